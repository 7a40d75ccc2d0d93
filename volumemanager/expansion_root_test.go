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

// bindDisk binds the claim "v" to a local volume on a loop device, and returns the device's file too.
func (w *world) bindDisk(t *testing.T, fsType string) (pv *v1.PersistentVolume, backing string) {
	backing = t.TempDir() + "/disk"
	run(t, "truncate", "--size=300M", backing)
	device := run(t, "losetup", "--find", "--show", backing)
	t.Cleanup(func() { run(t, "losetup", "--detach", device) })
	_, pv = w.bind("v", "", v1.ReadWriteOnce)
	pv.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: device, FSType: &fsType}}
	return pv, backing
}

// It uses btrfs, since growing a mounted ext4 takes CAP_SYS_RESOURCE, which a container's root lacks.
func TestALocalDiskIsExpandedOnceItAndItsVolumeHaveGrown(t *testing.T) {
	w := newWorld(t)
	pv, backing := w.bindDisk(t, "btrfs")
	m, _ := w.start()
	pod := podWith("p", claimVolume("v"))
	must(t, m.WaitMounted(within(t, time.Minute), pod, nil))
	defer removePod(t, m, pod)
	path := pathOf(t, m, pod, "v")
	must(t, os.WriteFile(path+"/f", []byte("data"), 0o600))

	awaitClaim := func(edit string, reached func(*v1.PersistentVolumeClaimStatus) bool) {
		t.Helper()
		pod = pod.DeepCopy()
		pod.Labels = map[string]string{"edit": edit} // It saves a minute's wait.
		m.SetPod(pod)
		for waiting := within(t, time.Minute); ; time.Sleep(10 * time.Millisecond) {
			if claim, _ := w.claims.Get(waiting, "v"); reached(&claim.Status) {
				return
			} else if waiting.Err() != nil {
				t.Fatalf("after the edit of the %s, the claim has %+v", edit, claim.Status)
			}
		}
	}

	pv = pv.DeepCopy()
	pv.Spec.Capacity = size("2Gi")
	w.pvs.set("v", pv)
	awaitClaim("volume", func(c *v1.PersistentVolumeClaimStatus) bool {
		return len(c.Conditions) == 1 && strings.Contains(c.Conditions[0].Message, "enlarge the disk") && c.Capacity.Storage().String() == "1Gi"
	})

	run(t, "truncate", "--size=2G", backing)
	run(t, "losetup", "--set-capacity", pv.Spec.Local.Path)
	awaitClaim("disk", func(c *v1.PersistentVolumeClaimStatus) bool {
		return len(c.Conditions) == 0 && c.Capacity.Storage().String() == "2Gi"
	})
	var fs unix.Statfs_t
	must(t, unix.Statfs(path, &fs))
	if total := fs.Blocks * uint64(fs.Bsize); total != 2<<30 || read(path+"/f") != "data" {
		t.Errorf("the file system has %d bytes, and the file %q", total, read(path+"/f"))
	}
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
