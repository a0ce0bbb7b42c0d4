#!/busybox sh
# shellcheck shell=dash
# The guest's first process. It mounts the folders that /shares lists and runs /job, whose output
# goes to the second serial port and whose status to the third. An error here ends the guest.
set -eu
echo booted

/busybox mkdir -p /dev /proc /sys /tmp
/busybox mount -t devtmpfs dev /dev
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sys /sys
/busybox mount -t cgroup2 cgroup /sys/fs/cgroup
/busybox mount -t tmpfs tmp /tmp
echo +cpuset >/sys/fs/cgroup/cgroup.subtree_control
/busybox ip link set lo up

for driver in /drivers/*.ko; do
  /busybox insmod "$driver"
done
while read -r tag folder; do
  /busybox mkdir -p "$folder"
  /busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 "$tag" "$folder"
done </shares
for name in bin lib lib64 sbin; do
  [ -e "/$name" ] || /busybox ln -s "usr/$name" "/$name"
done

# Closing a port waits for its output to drain.
/busybox stty -F /dev/ttyS1 -opost
status=0
/busybox sh /job </dev/null >/dev/ttyS1 2>&1 || status=$?
echo "$status" >/dev/ttyS2
/busybox poweroff -f
