package checkpoint

import (
	"errors"
	"os"
	"testing"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/podstate"
	"deckhand/internal/record"
)

// testdata/v1 is what an agent wrote of a pod that failed, and of one whose
// container it was stopping for a failed liveness probe.
func TestCheckpointsOfVersion1Open(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata/v1")); err != nil {
		t.Fatal(err)
	}
	all, err := Store{Dir: dir}.LoadAll(logr.Discard())
	if err != nil || len(all) != 2 {
		t.Fatalf("LoadAll = %v, %v", all, err)
	}
	for uid, r := range all {
		if r.Origin.Source != podstate.FromFile || r.Origin.Hash != string(uid) || r.StartTime.IsZero() {
			t.Errorf("%s: %+v", r.Name, r.Checkpoint)
		}
		if r.Name == "done-node1" {
			if r.Termination.Cause != podstate.Finished || r.FinalStatus.Phase != v1.PodFailed || r.FinalStatus.ContainerStatuses[0].State.Terminated.ExitCode != 3 {
				t.Errorf("%s: %+v", r.Name, r.Checkpoint)
			}
			continue
		}
		if len(r.Kills) != 1 {
			t.Errorf("%s has kills %v", r.Name, r.Kills)
		}
		for id, kill := range r.Kills {
			if result := r.ProbeResults[id]; !kill.Restart || !kill.Deadline.After(r.StartTime) || !result.Ready || result.Failed != "liveness" {
				t.Errorf("%s: %+v, %+v", r.Name, kill, result)
			}
		}
	}
}

// testdata/v1-hooks is what a worker wrote of a deleted pod. One container's
// preStop hook had run, and the other's postStart hook had not finished.
func TestACheckpointWithHooksOpens(t *testing.T) {
	entry, err := Store{Dir: "testdata/v1-hooks"}.file("web").Peek()
	if err != nil || len(entry.PreStopDone) != 1 || len(entry.PostStartPending) != 1 {
		t.Fatalf("Peek = %+v, %v", entry, err)
	}
	for id, pending := range entry.PostStartPending {
		if !pending || entry.PreStopDone[id] {
			t.Errorf("pending %v, done %v", entry.PostStartPending, entry.PreStopDone)
		}
	}
}

func TestANewerCheckpointStopsTheStart(t *testing.T) {
	store := Store{Dir: t.TempDir()}
	if err := os.WriteFile(store.file("uid").Path, []byte(`{"version": 99}`), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := store.LoadAll(logr.Discard()); !errors.Is(err, record.ErrNewer) {
		t.Errorf("LoadAll = %v", err)
	}
}
