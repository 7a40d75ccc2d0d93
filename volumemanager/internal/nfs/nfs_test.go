package nfs

import (
	"slices"
	"testing"

	"github.com/moby/sys/mountinfo"
	v1 "k8s.io/api/core/v1"

	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/volume"
)

func TestArguments(t *testing.T) {
	spec := &volume.Spec{Source: &v1.Volume{}, ReadOnly: true, PV: &v1.PersistentVolume{Spec: v1.PersistentVolumeSpec{MountOptions: []string{"hard"},
		PersistentVolumeSource: v1.PersistentVolumeSource{NFS: &v1.NFSVolumeSource{Server: "::1", Path: "/data"}}}}}
	if export, options := arguments(spec); export != "[::1]:/data" || !slices.Equal(options, []string{"hard", "ro"}) {
		t.Errorf("got %s with %v", export, options)
	}
}

func TestTheSecondEntriesOfABindMountedRootAreNoUsers(t *testing.T) {
	own, other := volume.Ref{Pod: "p", Kind: volume.NFS, Name: "v"}, volume.Ref{Pod: "other", Kind: volume.NFS, Name: "v"}
	root, source := volume.Root("/absent/kubelet"), volume.Root("/absent/disk")
	table := mounts.Table{}
	for _, r := range []volume.Root{root, source} {
		for _, point := range []string{r.Mount(own), r.SubPaths(own) + "/c/0", r.Mount(other)} {
			table[point] = &mountinfo.Info{Mountpoint: point, Minor: 50}
		}
	}
	for want, released := range map[string][]volume.Ref{source.Mount(other): nil, "": {other}} {
		teardown := Teardown{Root: root, Ref: own, Released: func() []volume.Ref { return released }}
		if got := teardown.usedAt(table, teardown.mountsOf(table, own)); got != want {
			t.Errorf("with %v released, it is used at %q, want %q", released, got, want)
		}
	}
}
