#!/usr/bin/env bash
# Runs a built kit on the simulated CUDA driver, with a short trace in the place of the real ones.
# usage: simulated.sh KIT LIBSIMDRV_CUDA
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

test "$(du -sm --apparent-size "$1" | cut -f1)" -le 50
cp -r "$1" "$work/kit"
rm "$work"/kit/traces/*
awk 'BEGIN { print "op,id,size"; for (i = 0; i < 60; i++) {
    if (i >= 8) print "f," i % 8 ","; print "a," i % 8 "," 1 + i * 1234567 % 9000000 } }' >"$work/kit/traces/short.csv"
ln -s "$(realpath "$2")" "$work/libcuda.so.1"

LD_LIBRARY_PATH=$work SIMDRV_CUDA="set devices 2" SIMDRV_VIOLATIONS=$work/violations \
    "$work/kit/run" --backend cuda --seconds 50 -o "$work"
grep -q '"simulated": true' "$work/results.json"
! cat "$work/violations" 2>/dev/null
