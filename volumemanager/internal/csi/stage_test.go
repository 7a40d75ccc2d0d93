package csi

import (
	"os"
	"path/filepath"
	"testing"

	"deckhand/volumemanager/internal/expansion"
	"deckhand/volumemanager/internal/mounts"
	"deckhand/volumemanager/internal/volume"
)

func TestWhichMountsBlockAnUnstage(t *testing.T) {
	p := &Plugin{Root: volume.Root(t.TempDir()), Expander: &expansion.Expander{}}
	ref, other := volume.Ref{Driver: "d.test", Handle: "own"}, volume.Ref{Driver: "d.test", Handle: "other"}
	if _, err := (record{Driver: other.Driver, Handle: other.Handle}).save(p.stagingRecordDir(other)); err != nil {
		t.Fatal(err)
	}
	for _, tc := range []struct {
		name, source, point, root string
		holds                     bool
	}{
		{"a bind mount", "/dev/sdb", "/backup", "/", true},
		{"a folder of the disk", "/dev/sdb", "/backup", "/db", true},
		{"a target that has lost its record", "/dev/sdb", p.Root.Pod("p", "volumes", string(volume.CSI), "v", "mount"), "/", true},
		{"another export of the server", "server:/", "/mnt", "/home", false},
		{"another volume of the same share", "//server/share", p.stagingPath(other), "/", false},
		{"the root folder's source", "/dev/sdb", "/data/k/plugins/kubernetes.io/csi/d.test/" + digest("own") + "/globalmount", "/", false},
	} {
		table := mounts.Table{p.stagingPath(ref): {Source: tc.source, Root: "/"}, tc.point: {Source: tc.source, Root: tc.root}}
		if err := p.checkNotMountedElsewhere(ref, table); (err != nil) != tc.holds {
			t.Errorf("%s: %v", tc.name, err)
		}
	}
}

func TestAnUnreadableRecordIsNotTakenForALostOne(t *testing.T) {
	p := &Plugin{Root: volume.Root(t.TempDir()), Expander: &expansion.Expander{}}
	ref := volume.Ref{Pod: "p", Kind: volume.CSI, Name: "v"}
	unreadable := filepath.Join(p.Root.Mount(ref), recordName)
	if err := os.MkdirAll(unreadable, 0o700); err != nil {
		t.Fatal(err)
	}
	if err := p.Unpublish(t.Context(), ref); err == nil || !volume.Exists(unreadable) {
		t.Errorf("Unpublish = %v, without the driver", err)
	}
}
