#!/bin/sh
# Takes the place of the script of this name. See docs/migrating.md.
exec "$(dirname "$(readlink -f "$0")")/run" kernsmith fastvideo-kernel "$@"
