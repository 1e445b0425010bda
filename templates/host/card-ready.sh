# shellcheck shell=sh
# Waits until the card's nodes are there and udev has given them their group, because Ollama looks for GPUs only once.

has_render_node() {
    for listed in /sys/bus/pci/devices/*/drm/renderD*; do
        read -r maker < "${listed%/drm/*}/vendor" && [ "$maker" = "$MAKER" ] && opens "/dev/dri/${listed##*/}" && return
    done
    return 1
} 2> /dev/null

opens() { [ -c "$1" ] && [ -r "$1" ] && [ -w "$1" ]; }

tries=60
until has_render_node && { [ -z "$ALSO" ] || opens "$ALSO"; }; do
    [ $((tries -= 1)) -gt 0 ] ||
        { echo "the GPU is not ready: $(id -un) cannot open its /dev/dri/renderD*${ALSO:+ or $ALSO}" >&2 && exit 1; }
    sleep 1
done
udevadm settle --timeout 10 2> /dev/null || true
