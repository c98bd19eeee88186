#!/usr/bin/env bash
# Usage: run.sh [SECONDS [NAME...]]
# Fuzzes each NAME_fuzzer.c and NAME_fuzzer.py in this folder, for ten minutes unless told otherwise.
# Corpora are kept in build/fuzz/NAME/corpus, and an input that fails is saved beside that folder.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/../.."

seconds=${1:-600}
names=("${@:2}")
if ((${#names[@]} == 0)); then
    for source in tests/fuzz/*_fuzzer.{c,py}; do
        names+=("$(basename "${source%_fuzzer.*}")")
    done
fi

compile=(clang -std=gnu11 -O1 -g -fno-math-errno -Iruntime/include -fno-sanitize-recover=all
    -fsanitize=fuzzer,address,undefined)
rm -rf build/fuzz/objects
mkdir -p build/fuzz/objects

# Each source is compiled once for all fuzzers, since the kernels take minutes.
add_objects() {
    for source; do
        local object=build/fuzz/objects/${source//\//_}.o options=(-c)
        if [[ $source == */engine/* ]]; then
            options+=(-fno-sanitize-coverage=trace-cmp) # which would make the kernels crawl
        fi
        [[ -f $object ]] || "${compile[@]}" "${options[@]}" "$source" -o "$object"
        objects+=("$object")
    done
}

for name in "${names[@]}"; do
    work=build/fuzz/$name
    fuzzer=("${PYTHON:-python3}" "tests/fuzz/${name}_fuzzer.py")
    mkdir -p "$work/corpus"
    if [[ -f tests/fuzz/${name}_fuzzer.c ]]; then
        fuzzer=("$work/fuzzer")
        objects=()
        add_objects runtime/src/{base,optimizer,optimizer/kernels,checkpoint}/*.c
        if [[ $name == program || $name == instruction ]]; then
            add_objects runtime/src/engine/{.,kernels}/*.c
        fi
        "${compile[@]}" "tests/fuzz/${name}_fuzzer.c" "${objects[@]}" -o "$work/fuzzer"
    fi
    folders=("$work/corpus")
    if [[ -d tests/fuzz/seeds/$name ]]; then
        folders+=("tests/fuzz/seeds/$name")
    elif [[ $name == program ]]; then
        cp tests/core/programs/*.fprog "$work/corpus"
    elif [[ $name == instruction ]]; then
        fuzzer+=(-max_len=320 -len_control=0) # from the start, enough dice for a whole instruction
    fi
    echo "Fuzzing $name for $seconds s"
    "${fuzzer[@]}" -max_total_time="$seconds" -timeout=20 -artifact_prefix="$work/" "${folders[@]}"
done
