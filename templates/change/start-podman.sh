# shellcheck shell=sh
mkdir -p "$KEYS" "$MODELS"
restart_service "$SCOPE"
