package plan

import (
	"slices"
	"testing"

	"deckhand/agent/internal/podstate"
)

func TestAStoppedPodKeepsItsLastRunUnlessTheNodeWantsTheSpace(t *testing.T) {
	for _, tc := range []struct {
		reason    string
		discarded []string
		removed   bool
	}{{"Preempting", nil, false}, {"Preempting", []string{"last"}, true}, {podstate.Evicted, nil, true}} {
		in := input(func(in *Input) {
			in.Seen.Runs = []podstate.Run{{ID: "last", SandboxID: "box", Name: "app", State: podstate.Exited}}
			in.Memory.Ending, in.Discarded = &podstate.Ending{Cause: podstate.Disrupted, Reason: tc.reason}, tc.discarded
			for _, step := range []podstate.Step{{Verb: podstate.StopSandbox, ID: "box"}, {Verb: podstate.UnmountVolumes}, {Verb: podstate.ReleaseResources}} {
				in.Done[step] = true
			}
		})
		if actions := Next(in).Actions; slices.ContainsFunc(actions, func(a podstate.Action) bool { return a.Verb == podstate.RemoveContainer }) != tc.removed {
			t.Errorf("%+v: planned %+v", tc, actions)
		}
	}
}
