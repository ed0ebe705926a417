#!/bin/sh
# Builds the default guest in DIR from the packages that this machine's apt offers. It needs no
# root, because packages are only unpacked. Usage: TABLE=ID guest.sh DIR minimal|full [PACKAGE...]
set -eu
out=$1
size=$2
shift 2
set -- busybox-static libgomp1 "$@"
if [ "$size" = full ]; then
  set -- "$@" bash coreutils stress-ng sysbench graphicsmagick libvips-tools zstd \
    nginx-light apache2-utils openssl memcached libmemcached-tools
fi
mkdir -p "$out"
work=$(mktemp -d "$out/build.XXXXXX")
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM HUP
cd "$work"
mkdir -p debs/partial kernel root/usr root/dev root/proc root/sys root/tmp root/etc

echo 'Downloading packages...'
: >status
apt-get install -qq --download-only --no-install-recommends -o Debug::NoLocking=1 \
  -o APT::Sandbox::User="$(id -un)" -o Dir::State::status="$work/status" \
  -o Dir::Cache::archives="$work/debs" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache= -- "$@"
# The cloud kernel has NVMe and ext4 built in, so it needs no initramfs.
kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends:/ { print $2 }')
apt-get download -qq -o APT::Sandbox::User="$(id -un)" "${kernel:?apt offers no Debian cloud kernel}"

echo 'Unpacking...'
dpkg-deb -x ./*.deb kernel
for dir in bin sbin lib lib64; do
  mkdir "root/usr/$dir"
  ln -s "usr/$dir" "root/$dir"
done
for deb in debs/*.deb; do
  dpkg-deb --fsys-tarfile "$deb" | tar -x -C root --keep-directory-symlink \
    --exclude=./usr/share/doc --exclude=./usr/share/man --exclude=./usr/share/locale
done
for tool in $(root/bin/busybox --list); do
  [ -e "root/bin/$tool" ] || [ -L "root/bin/$tool" ] || ln -s busybox "root/bin/$tool"
done
printf '%s\n' root:x:0:0::/tmp:/bin/sh nobody:x:65534:65534::/:/bin/false >root/etc/passwd
printf '%s\n' root:x:0: nogroup:x:65534: >root/etc/group
echo '127.0.0.1 localhost' >root/etc/hosts

megabytes=$(($(du -sm root | cut -f1) * 2 + 64))
truncate -s "$((megabytes + 1))M" root.img
printf 'label: dos\nlabel-id: 0x%s\nstart=1MiB\n' "$TABLE" | sfdisk -q root.img
mke2fs -q -F -t ext4 -O ^has_journal -E offset=1048576 -d root root.img "${megabytes}M" >/dev/null
mv kernel/boot/vmlinuz-* "$out/vmlinuz"
mv root.img "$out/root.img"
echo "The guest is in $out."
