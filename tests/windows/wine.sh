#!/bin/sh
# Runs a Windows program, with the Wine that prepare.sh has put in ROOT, in the checkout, which it sees as Z:\checkout.
# That Wine needs its own C library, hence the chroot. It has no network but loopback, and no process outlives it.
set -eu
[ $# -ge 2 ] || { echo "usage: $0 ROOT PROGRAM [ARGUMENT...]" >&2; exit 2; }
root=$1
shift

if [ $$ -ne 1 ]; then
    exec unshare --map-root-user --mount --net --pid --fork --kill-child "$0" "$root" "$@"
fi
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount --rbind /sys "$root/sys"
mount --bind "$(dirname "$0")/../.." "$root/checkout"

# Mono, Gecko and the debugger would open dialogs. Python brings Microsoft's own C runtime.
overrides='mscoree=;mshtml=;winedbg.exe=;ucrtbase=n,b'
# Python cannot start on the handles that Wine makes of some files and terminals, so it gets pipes.
exec env -i HOME=/tmp XDG_RUNTIME_DIR=/tmp LANG=C.UTF-8 WINEPREFIX=/wine WINEDEBUG=-all WINEDLLOVERRIDES="$overrides" \
    "$(PATH=$PATH:/usr/sbin command -v chroot)" "$root" /usr/bin/busybox sh -o pipefail -c '
    busybox ip link set lo up
    cd /checkout
    wine=/usr/lib/x86_64-linux-gnu/wine/wine
    : | { $wine "$@" 2>&1; status=$?; ${wine}server -k; exit $status; } | busybox cat' sh "$@"
