#!/bin/sh
# Makes FOLDER/python: Windows's Python, with Intel's Windows driver and this checkout, run by Wine.
# It needs apt, micromamba and user namespaces, but not root, and installs nothing outside FOLDER.
set -eu
[ $# -eq 2 ] || { echo "usage: $0 FOLDER PYTHON, in the checkout; PYTHON is any of this machine's with pip" >&2; exit 2; }
mkdir -p "$1"
folder=$(cd "$1" && pwd) python=$2
root=$folder/root drive=$folder/root/wine/drive_c
version=3.11 # later ones call a function that Wine lacks

if [ "$(uname -m)" != x86_64 ] || ! command -v micromamba >/dev/null; then
    echo "This needs an x86-64 machine with micromamba, which fetches conda-forge's Python for Windows" >&2
    exit 2
fi

rm -f "$folder/python"
# Debian 12's Wine is too old. Without libc-bin's UTF-8 locale, Wine cannot name a file outside ASCII.
tests/debian_unstable.sh "$folder" wine wine64 busybox libc-bin
mkdir -p "$root/checkout" "$root/proc" "$root/sys" "$drive/windows/system32"
cp "$root/usr/x86_64-w64-mingw32/lib/zlib1.dll" "$drive/windows/system32" # as the package's own script would
micromamba create --yes --quiet --root-prefix "$folder/mamba" --platform win-64 --prefix "$drive/python" \
    --override-channels --channel conda-forge python=$version
# pip reads markers as this machine would, so what only Windows needs is named.
"$python" -m pip download --quiet --dest "$root/tmp/wheels" --only-binary :all: --platform win_amd64 \
    --python-version $version ".[cpu,serve,text]" pytest "tritonclient[http]==2.69.*" setuptools cffi colorama

wine() { tests/windows/wine.sh "$root" "$@"; }
wine 'C:\python\python.exe' -m venv 'C:\venv'
wine 'C:\venv\Scripts\python.exe' -m pip install --quiet --no-compile --no-index --find-links 'Z:\tmp\wheels' \
    --editable ".[cpu,serve,text]" pytest "tritonclient[http]"
# Wine's user is an administrator, for whom the OpenCL loader ignores the variable that names the `cpu` extra's driver.
wine reg add 'HKLM\Software\Khronos\OpenCL\Vendors' /v 'C:\venv\Library\bin\intelocl64.dll' /t REG_DWORD /d 0 /f
rm -rf "$folder/mamba" "$root/tmp/wheels"

cat >"$folder/python" <<END
#!/bin/sh
exec '$PWD/tests/windows/wine.sh' '$root' 'C:\\venv\\Scripts\\python.exe' "\$@"
END
chmod +x "$folder/python"
