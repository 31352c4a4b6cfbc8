#!/bin/sh
# Takes the place of the script of this name. See docs/migrating.md.
case ${1-none} in auto | "") shift ;; esac # The script took both for its default.
exec "$(dirname "$(readlink -f "$0")")/stand-in" "$0" ex_engine build-ex "$@"
