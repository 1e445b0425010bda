# shellcheck shell=sh
# usage: cuda-context.sh try|hold. Runs in a container of Ollama's image, which has no other program that starts CUDA.
# `try` succeeds if a new process finds a CUDA device. `hold` keeps the canary loaded there, and with it a context.
export OLLAMA_HOST=127.0.0.1:11434 OLLAMA_VULKAN=0 OLLAMA_NO_CLOUD=1 OLLAMA_KEEP_ALIVE=-1
log=/dev/shm/log

finds_cuda() {
    : > $log
    ollama serve >> $log 2>&1 &
    server=$! tries=1200
    until grep -q 'inference compute' $log; do
        [ -d /proc/$server ] && [ $((tries -= 1)) -gt 0 ] || return
        sleep 0.1
    done
    grep -qi 'inference compute.*library=cuda' $log
}

failure() { grep -aE "$FAILURE" $log | grep -av 'driver version is insufficient' | grep -m 1 .; }
reason() { failure || echo 'Ollama finds no CUDA device'; }

loads_canary() {
    printf 'FROM /canary.gguf\nPARAMETER num_gpu 99\n' > /dev/shm/Modelfile
    ollama create canary --file /dev/shm/Modelfile > /dev/null 2>&1 && ollama run canary '' > /dev/null 2>&1 &&
        ! failure && ollama ps | grep -q '100% GPU'
}

has_runner() { grep -qs "^PPid:[[:space:]]*$server\$" /proc/[0-9]*/status; }
report() { echo "$1" > /dev/shm/holding; }

if [ "$1" = try ]; then
    finds_cuda || failure | grep -q 'out of memory' || { reason && exit 1; } # a full card is no fault of CUDA's
    exit 0
fi

report starting
printf ongpu-hold > /proc/$$/comm # by which the guard finds us
while :; do
    if finds_cuda && loads_canary; then
        report held
        while has_runner; do sleep 5; done
        report starting
        rest=1
    else
        report "failed $(reason)"
        rest=60
    fi
    kill "$server"
    wait
    sleep $rest
done
