//go:build root

package volumemanager

import (
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
)

func run(t *testing.T, name string, args ...string) string {
	t.Helper()
	out, err := exec.Command(name, args...).CombinedOutput() //nolint:noctx // Clean-ups call it after the test's context has ended.
	if err != nil {
		t.Fatalf("%s: %v: %s", name, err, out)
	}
	return strings.TrimSpace(string(out))
}

func loopDevice(t *testing.T, size string) (device, backing string) {
	backing = t.TempDir() + "/disk"
	run(t, "truncate", "--size="+size, backing)
	device = run(t, "losetup", "--find", "--show", backing)
	t.Cleanup(func() { run(t, "losetup", "--detach", device) })
	return device, backing
}

// bindDisk binds the claim "v" to a local volume on a loop device, and returns the device's file too.
func (w *world) bindDisk(t *testing.T, fsType string) (pv *v1.PersistentVolume, backing string) {
	device, backing := loopDevice(t, "300M")
	_, pv = w.bind("v", "", v1.ReadWriteOnce)
	pv.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: device, FSType: &fsType}}
	return pv, backing
}

// awaitClaim returns once the claim "v" has a capacity, and one condition with the complaint in it, or none if that is empty.
func (w *world) awaitClaim(t *testing.T, m *Manager, pod *v1.Pod, capacity, complaint string) {
	t.Helper()
	pod = pod.DeepCopy()
	pod.Labels = map[string]string{"edit": capacity + complaint} // It saves a minute's wait.
	m.SetPod(pod)
	for waiting := within(t, time.Minute); ; time.Sleep(10 * time.Millisecond) {
		claim, _ := w.claims.Get(waiting, "v")
		c := claim.Status.Conditions
		if claim.Status.Capacity.Storage().String() == capacity && (complaint == "" && len(c) == 0 || complaint != "" && len(c) == 1 && strings.Contains(c[0].Message, complaint)) {
			return
		}
		if waiting.Err() != nil {
			t.Fatalf("the claim has %+v, and not %s with %q", claim.Status, capacity, complaint)
		}
	}
}

// It uses btrfs, since growing a mounted ext4 takes CAP_SYS_RESOURCE, which a container's root lacks.
func TestALocalDiskIsExpandedOnceItAndItsVolumeHaveGrown(t *testing.T) {
	w := newWorld(t)
	pv, backing := w.bindDisk(t, "btrfs")
	second, _ := loopDevice(t, "2G")
	m, _ := w.start()
	pod := podWith("p", claimVolume("v"))
	must(t, m.WaitMounted(within(t, time.Minute), pod, nil))
	defer removePod(t, m, pod)
	path := pathOf(t, m, pod, "v")
	must(t, os.WriteFile(path+"/f", []byte("data"), 0o600))
	raise := func(capacity string) {
		pv = pv.DeepCopy()
		pv.Spec.Capacity = size(capacity)
		w.pvs.set("v", pv)
	}
	enlarge := func(size string) {
		run(t, "truncate", "--size="+size, backing)
		run(t, "losetup", "--set-capacity", pv.Spec.Local.Path)
	}

	raise("2Gi")
	w.awaitClaim(t, m, pod, "1Gi", "has 314572800 bytes")
	enlarge("1700M")
	w.awaitClaim(t, m, pod, "1Gi", "has 1782579200 bytes")
	enlarge("1900M")
	w.awaitClaim(t, m, pod, "2Gi", "")
	var fs unix.Statfs_t
	must(t, unix.Statfs(path, &fs))
	if total := fs.Blocks * uint64(fs.Bsize); total != 1900<<20 || read(path+"/f") != "data" {
		t.Errorf("the file system has %d bytes, and the file %q", total, read(path+"/f"))
	}

	run(t, "btrfs", "device", "add", second, path)
	raise("4Gi")
	w.awaitClaim(t, m, pod, "4Gi", "")
}

func TestALocalBlockVolumeIsExpandedOnceItsDiskHasGrown(t *testing.T) {
	w := newWorld(t)
	pv, backing := w.bindDisk(t, "")
	claim, _ := w.claims.Get(t.Context(), "v")
	pv.Spec.Capacity = size("2Gi")
	pv.Spec.VolumeMode, claim.Spec.VolumeMode = new(v1.PersistentVolumeBlock), new(v1.PersistentVolumeBlock)
	w.claims.set("v", claim)
	device, name := pv.Spec.Local.Path, t.TempDir()+"/by-label"
	must(t, os.Symlink(device, name))
	pv.Spec.Local.Path = name
	m, _ := w.start()
	pod := podWith("p", claimVolume("v"))
	pod.Spec.Containers[0].VolumeMounts = nil
	pod.Spec.Containers[0].VolumeDevices = []v1.VolumeDevice{{Name: "v", DevicePath: "/dev/v"}}
	must(t, m.WaitMounted(within(t, time.Minute), pod, nil))
	defer removePod(t, m, pod)
	w.awaitClaim(t, m, pod, "1Gi", "enlarge the disk")

	// The name moves to another disk, which says nothing about the pod's.
	other, _ := loopDevice(t, "10M")
	run(t, "ln", "--symbolic", "--force", other, name)
	run(t, "truncate", "--size=2G", backing)
	run(t, "losetup", "--set-capacity", device)
	w.awaitClaim(t, m, pod, "2Gi", "")
}

func TestAPodStartsOnALocalDiskThatCannotGrow(t *testing.T) {
	w := newWorld(t)
	pv, _ := w.bindDisk(t, "ext2")
	pv.Spec.Capacity = size("2Gi")
	m, _ := w.start()
	pod := podWith("p", claimVolume("v"))
	must(t, m.WaitMounted(within(t, time.Minute), pod, nil))
	defer removePod(t, m, pod)
	claim, _ := w.claims.Get(t.Context(), "v")
	if c := claim.Status.Conditions; len(c) != 1 || c[0].Type != v1.PersistentVolumeClaimNodeResizeError || claim.Status.Capacity.Storage().String() != "1Gi" {
		t.Errorf("the claim has %+v", claim.Status)
	}
}
