#!/bin/sh
# token.sh FILE ...: generates a token in each file that has none.
set -eu
umask 077
for file; do
    [ -s "$file" ] || python -c 'import secrets; print(secrets.token_hex(32))' >"$file"
done
