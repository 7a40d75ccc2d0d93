//go:build root

package critest

import (
	"testing"
	"time"

	"deckhand/agent/internal/cri"
	"deckhand/test/lab"
)

func TestContainerdKeepsTheContract(t *testing.T) {
	lab.Run(t, lab.Options{}, func(l *lab.Lab) {
		l.Agent.Stop()
		runtime, err := cri.Dial("/run/containerd/containerd.sock", "", time.Minute)
		if err != nil {
			t.Fatal(err)
		}
		contract(t, runtime, lab.Image)
	})
}
