package podset

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/pod/checkpoint"
	"deckhand/agent/internal/pod/source"
	"deckhand/agent/internal/pod/worker"
	"deckhand/agent/internal/podstate"
)

func TestOnlyWorkThatIsNotTakenUpIsUnhealthy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		set := New(Options{}) // It is not running, as if it hung.
		time.Sleep(24 * time.Hour)
		if set.Check() != nil {
			t.Errorf("an idle set: %v", set.Check())
		}
		set.ReplaceAPI(nil)
		time.Sleep(backlogLimit)
		if set.Check() != nil {
			t.Errorf("within the limit: %v", set.Check())
		}
		time.Sleep(time.Second)
		if set.Check() == nil {
			t.Error("healthy although work has waited beyond the limit")
		}
	})
}

func TestItsOwnUIDInItsManifestDoesNotReplaceAStaticPod(t *testing.T) {
	pod := source.Pod{Pod: &v1.Pod{}, Origin: podstate.Origin{Source: podstate.FromFile, Hash: "with uid"}, HashWithoutUID: "without"}
	for hash, want := range map[string]bool{"with uid": false, "without": false, "older": true} {
		left := &leftover{checkpoint: podstate.Checkpoint{Origin: podstate.Origin{Source: podstate.FromFile, Hash: hash}}}
		if got := (&state{}).supersedes(pod, left); got != want {
			t.Errorf("a pod made from %q: replaced is %v", hash, got)
		}
	}
}

func TestAStaticPodTakesTheUIDOfTheKubeletsLiveOne(t *testing.T) {
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "etcd", Image: "etcd:3"}}}}
	pod.Name, pod.UID, pod.Annotations = "etcd-node", "ours", map[string]string{}
	st := &state{leftovers: map[types.UID]*leftover{}, kubeletUIDs: map[string]types.UID{}}
	for _, uid := range []types.UID{"dead1", "dead2", "dead3", "live", "dead4", "dead5"} {
		left, instance := st.ensureLeftover(uid), podstate.Instance{State: podstate.Exited, FinishedAt: time.Unix(1, 0)}
		if uid == "live" {
			instance = podstate.Instance{State: podstate.Running}
		}
		left.name, left.checkpoint.Origin.Source, left.instances = nameOf(pod), podstate.FromFile, []podstate.Instance{instance}
		left.containerHashes = map[string]string{"etcd": podstate.ContainerHash(&pod.Spec.Containers[0])}
	}
	if got := st.adoptKubeletUID(source.Pod{Pod: pod, Origin: podstate.Origin{Source: podstate.FromFile, Hash: "ours"}}); got.UID != "live" {
		t.Errorf("it took the UID %s", got.UID)
	}
	clear(st.leftovers)
	st.Set = New(Options{})
	st.entries = map[types.UID]*entry{"live": {Worker: worker.New(&worker.Dependencies{}, worker.InitialState{Pod: pod}), pod: pod, origin: podstate.Origin{Source: podstate.FromFile, Hash: "ours"}}}
	st.Recreate("live")
	st.inbox.Deliver(st)
	if !st.entries["live"].removed || st.kubeletUIDs["ours"] != "live" {
		t.Errorf("after Recreate the UIDs are %v", st.kubeletUIDs)
	}
}

func TestLeftoversAreTheAdmittedPodsOfOneSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		origin := podstate.Origin{Source: podstate.FromWorkload, File: "app.yaml"}
		st := &state{Set: New(Options{}), leftovers: map[types.UID]*leftover{
			"running":  {uid: "running", admitted: true, checkpoint: podstate.Checkpoint{Origin: origin}},
			"stopping": {uid: "stopping", admitted: true, checkpoint: podstate.Checkpoint{Origin: origin, Termination: &podstate.Termination{Cause: podstate.Deleted}}},
			"bare":     {uid: "bare", admitted: true, checkpoint: podstate.Checkpoint{Origin: podstate.Origin{Source: podstate.FromFile}}},
			"logs":     {uid: "logs"},
		}}
		go func() {
			<-st.inbox.Arrived()
			st.inbox.Deliver(st)
		}()
		got, err := st.Leftovers(t.Context(), podstate.FromWorkload)
		running, stopping := Leftover{UID: "running", File: "app.yaml"}, Leftover{UID: "stopping", File: "app.yaml", Deleted: true}
		if err != nil || len(got) != 2 || !slices.Contains(got, running) || !slices.Contains(got, stopping) {
			t.Errorf("got %+v, %v", got, err)
		}
	})
}

func TestTheCheckpointOfAPodThatARebootRevivesIsWrittenAgain(t *testing.T) {
	store := checkpoint.Store{Dir: t.TempDir(), BootID: "earlier"}
	for uid, cause := range map[types.UID]podstate.TerminationCause{"shut down": podstate.Disrupted, "finished": podstate.Finished} {
		stored := podstate.Checkpoint{Origin: podstate.Origin{Source: podstate.FromFile}, Termination: &podstate.Termination{Cause: cause}}
		if err := store.Save(uid, checkpoint.Entry{Checkpoint: stored}); err != nil {
			t.Fatal(err)
		}
	}
	store.BootID = "this"
	st := &state{Set: New(Options{Workers: &worker.Dependencies{Checkpoints: store}}), ctx: t.Context(), leftovers: map[types.UID]*leftover{}}
	if err := st.discoverCheckpoints(); err != nil || !st.leftovers["shut down"].revived || st.leftovers["finished"].revived {
		t.Errorf("got %+v and %+v, %v", st.leftovers["shut down"], st.leftovers["finished"], err)
	}
}
