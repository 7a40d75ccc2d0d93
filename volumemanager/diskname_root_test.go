//go:build root

package volumemanager

import (
	"os"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
)

// bindNamedDisk is bindDisk with a link as the volume's path, like those under /dev/disk.
func (w *world) bindNamedDisk(t *testing.T, mode v1.PersistentVolumeMode) (pv *v1.PersistentVolume, device string) {
	pv, _ = w.bindDisk(t, "")
	claim, _ := w.claims.Get(t.Context(), "v")
	pv.Spec.VolumeMode, claim.Spec.VolumeMode = &mode, &mode
	w.claims.set("v", claim)
	device, pv.Spec.Local.Path = pv.Spec.Local.Path, t.TempDir()+"/by-label"
	must(t, os.Symlink(device, pv.Spec.Local.Path))
	return pv, device
}

func podWithRawDisk() *v1.Pod {
	pod := podWith("p", claimVolume("v"))
	pod.Spec.Containers[0].VolumeMounts = nil
	pod.Spec.Containers[0].VolumeDevices = []v1.VolumeDevice{{Name: "v", DevicePath: "/dev/v"}}
	return pod
}

const rawDiskLinks = "volumeDevices/kubernetes.io~local-volume"

func TestAPodKeepsItsRawDiskWhenTheNameMovesAndTheAgentRestarts(t *testing.T) {
	w := newWorld(t)
	pv, device := w.bindNamedDisk(t, v1.PersistentVolumeBlock)
	other, _ := loopDevice(t, "10M")
	pod, name := podWithRawDisk(), pv.Spec.Local.Path
	m, stop := w.start()
	must(t, m.WaitMounted(within(t, time.Minute), pod, nil))
	defer func() { removePod(t, m, pod) }()

	for _, change := range [][]string{{"ln", "--symbolic", "--force", other, name}, {"rm", name}} {
		stop()
		run(t, change[0], change[1:]...)
		m, stop = w.start()
		must(t, m.WaitMounted(within(t, 10*time.Second), pod, nil))
		if got, err := os.Readlink(m.root.Pod("p", rawDiskLinks, pv.Name)); got != device {
			t.Errorf("after %s the pod has %s, not %s (%v)", change, got, device, err)
		}
	}
}

func TestAPodWhoseRawDiskIsGoneGetsNoOther(t *testing.T) {
	other, _ := loopDevice(t, "10M")
	for name, linked := range map[string]string{"unplugged": "/dev/unplugged", "replaced": other} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			pv, _ := w.bindNamedDisk(t, v1.PersistentVolumeBlock)
			pod := podWithRawDisk()
			m, stop := w.start()
			must(t, m.WaitMounted(within(t, time.Minute), pod, nil))
			stop()
			run(t, "ln", "--symbolic", "--force", linked, m.root.Pod("p", rawDiskLinks, pv.Name))
			run(t, "ln", "--symbolic", "--force", other, pv.Spec.Local.Path)

			m, _ = w.start()
			defer removePod(t, m, pod)
			if err := m.WaitMounted(within(t, 2*time.Second), pod, nil); err == nil || !strings.Contains(err.Error(), "unplugged or replaced") {
				t.Errorf("WaitMounted = %v", err)
			}
		})
	}
}

func TestAMountedDiskNeedsNoName(t *testing.T) {
	w := newWorld(t)
	pv, _ := w.bindNamedDisk(t, v1.PersistentVolumeFilesystem)
	first, second := podWith("first", claimVolume("v")), podWith("second", claimVolume("v"))
	m, stop := w.start()
	must(t, m.WaitMounted(within(t, time.Minute), first, nil))
	stop()
	must(t, os.Remove(pv.Spec.Local.Path))

	m, _ = w.start()
	for _, pod := range []*v1.Pod{first, second} {
		defer removePod(t, m, pod)
		must(t, m.WaitMounted(within(t, 10*time.Second), pod, nil))
	}
}
