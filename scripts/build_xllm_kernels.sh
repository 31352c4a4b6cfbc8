#!/bin/sh
# Takes the place of the script of this name. See docs/migrating.md.
exec "$(dirname "$(readlink -f "$0")")/stand-in" "$0" ex_engine xllm-kernels "$@"
