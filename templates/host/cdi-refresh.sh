#!/bin/sh
# usage: cdi-refresh.sh SPEC STAMP
# Managed by ongpu. Generates the CDI spec. The time of STAMP is when its content last changed.
set -eu
spec=$1 stamp=$2
checksum() { sort "$1" 2> /dev/null | cksum; }

mkdir -p "${spec%/*}" "${stamp%/*}"
# Through stdout: given a file name, nvidia-ctk adds ".yaml", and engines would read the draft as a spec.
draft=$spec.ongpu-draft
trap 'rm -f "$draft"' EXIT
unset NVIDIA_CTK_CDI_OUTPUT_FILE_PATH
nvidia-ctk cdi generate > "$draft"

sum=$(checksum "$draft")
[ "$sum" != "$(checksum "$spec")" ] || [ "$sum" != "$(cat "$stamp" 2> /dev/null)" ] || exit 0
echo "$sum" > "$stamp"
mv "$draft" "$spec"
