package workloads

import (
	"fmt"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/pod/source"
	"deckhand/agent/internal/podstate"
)

func TestItsOwnUIDInItsManifestDoesNotReplaceABarePod(t *testing.T) {
	pod := &v1.Pod{}
	pod.Name, pod.UID = "db", "first"
	for _, manifest := range []string{"first", "relabelled"} {
		current := barePods{podKey(pod): {Pod: pod, Origin: podstate.Origin{Hash: "first"}, Manifest: manifest}}
		pinned := source.Pod{Pod: pod, Origin: podstate.Origin{Hash: "with its UID"}, HashWithoutUID: manifest}
		p := planBarePods(current, source.Report{Pods: []source.Pod{pinned}}, observation{})
		if len(p.pull) > 0 || len(p.run) != 1 || p.run[0].Origin.Hash != "first" {
			t.Errorf("last made from %q: the plan is %+v", manifest, p)
		}
	}
}

func TestAnEditThatCannotStartIsHeldBackWhileThePodWillRunAgain(t *testing.T) {
	const pod = `{apiVersion: v1, kind: Pod, metadata: {name: db}, spec: {containers: [{name: c, image: %s}]}}`
	stopped := func(cause podstate.TerminationCause, reason string) func(*fakePod) {
		return func(p *fakePod) {
			p.phase, p.termination = v1.PodFailed, &podstate.Termination{Cause: cause, Reason: reason}
		}
	}
	for _, tc := range []struct {
		name   string
		change func(*fakePod)
		want   []string
	}{
		{"the machine shuts down", stopped(podstate.Disrupted, podstate.ShutDown), nil},
		{"a command restarts it", stopped(podstate.Deleted, ""), nil},
		{"the runtime forgets its containers", func(p *fakePod) { p.forgotten = true }, nil},
		{"but not once it has finished", stopped(podstate.Finished, ""), []string{"0s start absent"}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			inFakeTime(t, func(m *machine) {
				m.apply(fmt.Sprintf(pod, "one"))
				m.apply(fmt.Sprintf(pod, "absent"))
				m.wait(time.Hour)
				m.takeEvents()
				m.change(func() {
					for _, p := range m.pods {
						tc.change(p)
					}
				})
				m.wait(time.Minute)
				m.restartAgent()
				m.expect(tc.want...)
			})
		})
	}
}
