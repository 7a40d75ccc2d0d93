package userns

import (
	"os"
	"path/filepath"
	"testing"

	"k8s.io/apimachinery/pkg/types"
)

func TestRangesAreKeptAndNeverShared(t *testing.T) {
	dir := t.TempDir()
	subIDs := filepath.Join(dir, "subuid")
	if err := os.WriteFile(subIDs, []byte("ann:100000:65536\nkubelet:131072:131072\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	first := func(uid types.UID) uint32 {
		if err := os.MkdirAll(filepath.Join(dir, string(uid)), 0o700); err != nil {
			t.Fatal(err)
		}
		ids, err := (&Allocator{PodsDir: dir, PerPod: 65536, SubIDFile: subIDs}).Range(uid) // As after a restart.
		if err != nil {
			return 0
		}
		return ids[0].GetHostId()
	}
	if got := [...]uint32{first("a"), first("b"), first("a"), first("c")}; got != [...]uint32{131072, 196608, 131072, 0} {
		t.Errorf("ranges begin at %v", got)
	}
	if err := os.RemoveAll(filepath.Join(dir, "a")); err != nil {
		t.Fatal(err)
	}
	if got := first("c"); got != 131072 {
		t.Errorf("a removed pod's range was not reused: %d", got)
	}
}
