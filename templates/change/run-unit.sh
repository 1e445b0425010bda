# shellcheck shell=sh
systemctl reset-failed "$UNIT" 2> /dev/null || true
systemctl restart "$UNIT" || fail "$(journalctl --unit "$UNIT" --lines 8 --output cat)"
