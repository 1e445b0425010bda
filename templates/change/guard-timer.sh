# shellcheck shell=sh
# systemd reads a new unit when it is first started. A reload could take the GPU from other containers, and after
# `systemctl enable`, systemd would ask for one.
mkdir -p "${LINK%/*}"
ln -sf "../${LINK##*/}" "$LINK"
systemctl "$SCOPE" restart "${LINK##*/}"
