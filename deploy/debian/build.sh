#!/usr/bin/env bash
# build.sh BUILD ONNXRUNTIME OUTPUT: makes a .deb of a finished build, for this release of Debian or
# Ubuntu. ONNXRUNTIME is the capi folder of the onnxruntime wheel.
set -euo pipefail
umask 022
here=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
root=$here/../..
build=$(realpath "$1")
onnxruntime=$(realpath "$2")
mkdir -p "$3"
output=$(realpath "$3")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
tree=debian/shunter

DESTDIR=$work/$tree cmake --install "$build" --prefix /usr --strip >/dev/null
install -Dm644 "$onnxruntime"/libonnxruntime.so.* $tree/usr/lib/shunter/libonnxruntime.so.1
install -Dm644 -t $tree/usr/share/doc/shunter/onnxruntime "$onnxruntime"/../{LICENSE,ThirdPartyNotices.txt}
install -Dm644 "$root/LICENSE" $tree/usr/share/doc/shunter/copyright
install -Dm644 -t $tree/lib/systemd/system "$root/deploy/systemd/shunter.service"
install -Dm644 -t $tree/etc/shunter "$root/deploy/systemd/shunter.toml"
install -d $tree/usr/share/shunter/examples $tree/usr/lib/python3/dist-packages $tree/srv/shunter/models
cp -r "$root/clients/examples/digits" $tree/usr/share/shunter/examples
cp -rL "$build/python/shunter" $tree/usr/lib/python3/dist-packages
find $tree -name __pycache__ -prune -exec rm -r {} +
extension=$tree/usr/lib/python3/dist-packages/shunter/_native.abi3.so
strip $extension

install -Dm755 -t $tree/DEBIAN "$here"/{postinst,prerm,postrm}
# dpkg-shlibdeps reads nothing from this file, but insists on it.
touch debian/control
libraries=$(dpkg-shlibdeps -O --warnings=0 $tree/usr/bin/* $tree/usr/lib/shunter/* $extension)
version=$("$build/bin/shunterd" --version)
echo /etc/shunter/shunter.toml >$tree/DEBIAN/conffiles
sed -e "s/@VERSION@/$version/; s/@ARCHITECTURE@/$(dpkg --print-architecture)/" \
  -e "s/@SIZE@/$(du -sk $tree | cut -f1)/; s/@LIBRARIES@/${libraries#*=}/" \
  "$here/control" >$tree/DEBIAN/control
dpkg-deb --root-owner-group -Zzstd -z9 --build $tree "$output" >/dev/null
