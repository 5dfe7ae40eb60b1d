#!/usr/bin/env bash
# Prints the time of urUSMDeviceAlloc plus urUSMFree on both libraries. `make ur-speed` runs it.
set -euo pipefail

clients=${1:?usage: ur_speed.sh CLIENTS TARGET} target=${2:?usage: ur_speed.sh CLIENTS TARGET}
intel=$clients/python program=$target/release/ur-speed

c++ -std=c++17 -O2 -I "$intel/include/unified-runtime" "$(dirname "$0")/programs/ur.cpp" \
    -L "$intel/lib" -Wl,-rpath-link,"$intel/lib" -lur_loader -o "$program"

# measure ADAPTER FOLDER: one `workload=ns` a line.
measure() {
    LD_LIBRARY_PATH=$2:$intel/lib:$clients/conda/lib UR_LOADER_USE_LEVEL_ZERO_V2=$(($1 - 1)) \
        ZE_ENABLE_ALT_DRIVERS=$target/debug/libsimdrv_level_zero.so UR_L0_USE_IMMEDIATE_COMMANDLISTS=1 \
        "$program" speed "${PAIRS:-500000}" | grep -v ^adapter=
}

printf '%-8s %-10s %10s %10s   (ns per pair, on a simulated driver)\n' adapter workload UMF drop-in
for adapter in 1 2; do
    umf=$(measure $adapter "$intel/lib")
    ours=$(measure $adapter "$target/release/umf")
    paste -d= <(echo "$umf") <(echo "$ours") |
        awk -F= -v adapter=$adapter '{ printf "%-8s %-10s %10s %10s   %.1fx\n", adapter, $1, $2, $4, $2 / $4 }'
done
