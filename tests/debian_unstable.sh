#!/bin/sh
# Unpacks packages of Debian unstable, with all that they depend on, into FOLDER/root, in place of what was there.
# It needs apt and Debian's keys, but not root, and changes nothing outside FOLDER.
set -eu
[ $# -ge 2 ] || { echo "usage: $0 FOLDER PACKAGE..." >&2; exit 2; }
mkdir -p "$1"
folder=$(cd "$1" && pwd)
shift
root=$folder/root apt=$folder/apt
keys=/usr/share/keyrings/debian-archive-keyring.gpg

if ! command -v apt-get >/dev/null || [ ! -e $keys ]; then
    echo "Unpacking Debian's packages needs Debian or Ubuntu, with: sudo apt install debian-archive-keyring" >&2
    exit 2
fi
mirror=${DEBIAN_MIRROR:-$(apt-get update --print-uris | sed -n "s#^'\(.*/debian\)/dists/.*#\1#p" | head -n 1)}
if [ -z "$mirror" ]; then
    echo "This machine's apt uses no mirror of Debian: set DEBIAN_MIRROR to the address of one" >&2
    exit 2
fi

rm -rf "$apt" "$root"
mkdir -p "$apt/lists/partial" "$apt/archives/partial" "$apt/none"
: >"$apt/status"  # so that apt believes nothing is installed
echo "deb [signed-by=$keys] $mirror unstable main" >"$apt/sources.list"
# The host's settings hold its proxy, but also hooks that would clean or mark its own caches.
cat >"$apt/apt.conf" <<END
#clear APT::Architectures;
#clear APT::Default-Release;
#clear APT::Update;
APT::Sandbox::User "$(id -un)";
Dir { State "$apt"; State::status "$apt/status"; Cache "$apt"; };
Dir::Etc { SourceList "$apt/sources.list"; SourceParts "$apt/none"; PreferencesParts "$apt/none"; };
END
apt-get -c "$apt/apt.conf" -qq --error-on=any update
apt-get -c "$apt/apt.conf" -qq --download-only --no-install-recommends install "$@"
for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
rm -rf "$apt"

# What a program expects of its root, and no package but base-files brings.
mkdir -p "$root/dev" "$root/tmp"
for name in bin lib lib64; do
    [ -e "$root/$name" ] || ln -sfn "usr/$name" "$root/$name"
done
