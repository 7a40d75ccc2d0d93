package nfs

import (
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"

	"deckhand/volumemanager/internal/volume"
)

func TestArguments(t *testing.T) {
	spec := &volume.Spec{Source: &v1.Volume{}, ReadOnly: true, PV: &v1.PersistentVolume{Spec: v1.PersistentVolumeSpec{MountOptions: []string{"hard"},
		PersistentVolumeSource: v1.PersistentVolumeSource{NFS: &v1.NFSVolumeSource{Server: "::1", Path: "/data"}}}}}
	if export, options := arguments(spec); export != "[::1]:/data" || !slices.Equal(options, []string{"hard", "ro"}) {
		t.Errorf("got %s with %v", export, options)
	}
}
