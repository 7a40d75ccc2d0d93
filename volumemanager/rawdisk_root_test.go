//go:build root

package volumemanager

import (
	"os"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
)

func TestAPodKeepsItsRawDiskWhenTheNameMovesAndTheAgentRestarts(t *testing.T) {
	w := newWorld(t)
	pv, _ := w.bindDisk(t, "")
	claim, _ := w.claims.Get(t.Context(), "v")
	pv.Spec.VolumeMode, claim.Spec.VolumeMode = new(v1.PersistentVolumeBlock), new(v1.PersistentVolumeBlock)
	w.claims.set("v", claim)
	device, name := pv.Spec.Local.Path, t.TempDir()+"/by-label"
	other, _ := loopDevice(t, "10M")
	must(t, os.Symlink(device, name))
	pv.Spec.Local.Path = name
	pod := podWith("p", claimVolume("v"))
	pod.Spec.Containers[0].VolumeMounts = nil
	pod.Spec.Containers[0].VolumeDevices = []v1.VolumeDevice{{Name: "v", DevicePath: "/dev/v"}}
	m, stop := w.start()
	must(t, m.WaitMounted(within(t, time.Minute), pod, nil))
	defer func() { removePod(t, m, pod) }()

	for _, change := range [][]string{{"ln", "--symbolic", "--force", other, name}, {"rm", name}} {
		stop()
		run(t, change[0], change[1:]...)
		m, stop = w.start()
		must(t, m.WaitMounted(within(t, 10*time.Second), pod, nil))
		if got, err := os.Readlink(m.root.Pod("p", "volumeDevices/kubernetes.io~local-volume", pv.Name)); got != device {
			t.Errorf("after %s the pod has %s, not %s (%v)", change, got, device, err)
		}
	}
}
