# shellcheck shell=sh
mkdir -p "$KEYS" "$MODELS"
$COMPOSE --project-name ongpu --file "$FILE" up --detach --force-recreate
wait_for_container "$NAME"
