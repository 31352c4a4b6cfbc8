"""Write one kernel for each head size to the file named."""

import sys
from pathlib import Path

import jinja2

TEMPLATE = """
{% for size in sizes %}
__global__ void scale_{{ size }}(float* scores) { scores[threadIdx.x] *= rsqrtf({{ size }}); }
extern "C" void attend_{{ size }}(float* scores, int count) {
  scale_{{ size }}<<<1, count>>>(scores);
}
{% endfor %}
"""
Path(sys.argv[1]).write_text(jinja2.Template(TEMPLATE).render(sizes=[64, 128]))
