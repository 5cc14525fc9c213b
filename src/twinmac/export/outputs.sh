#!/bin/sh
# sh outputs.sh 'PATH...' COMMAND...
#
# Removes each PATH and runs COMMAND, which makes them anew. It first stops at any file there that
# is not just as twinmac or an earlier run left it: .twinmac-files lists their hashes.
set -eu
paths=$1
shift

sums() {
    for path in $paths; do
        if [ -e "$path" ] || [ -L "$path" ]; then
            find "$path" -type f ! -empty -exec sha256sum {} + -o -type l -printf 'link to %l  %p\n'
        fi
    done
}

touch .twinmac-files
found=$(sums)
foreign=$(printf %s "$found" | grep -vxFf .twinmac-files | sed 's/^[^ ]* .*  //; s/^[^ ]*  //; q')
if [ -n "$foreign" ]; then
    echo "$PWD/$foreign is in the way: make replaces only its own output. Move that file." >&2
    exit 1
fi
rm -rf $paths
trap 'sums >> .twinmac-files' EXIT
trap 'exit 1' HUP INT TERM
"$@"
