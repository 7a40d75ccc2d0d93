//go:build cluster

package cluster

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"deckhand/test/lab"
)

// crictlView describes the DaemonSet's pod and its container as crictl lists
// them, without what differs from one pod to the next, and Deckhand's own marks.
func crictlView(t *testing.T, machine *lab.Lab) (view []string) {
	t.Helper()
	type item struct {
		ID, State string
		Metadata  struct {
			Name, Namespace string
			Attempt         int
		}
		Labels, Annotations map[string]string
	}
	list := func(args ...string) item {
		var all struct{ Items, Containers []item }
		text := machine.Do(lab.Crictl(append(args, "--output=json")...)...)
		if err := json.Unmarshal([]byte(text), &all); err != nil || len(all.Items)+len(all.Containers) != 1 {
			t.Fatalf("crictl %s: want one entry, got %v:\n%s", args, err, text)
		}
		return append(all.Items, all.Containers...)[0]
	}
	pod := list("pods", "--label=app=each")
	for _, i := range []item{pod, list("ps", "--pod="+pod.ID)} {
		view = append(view, fmt.Sprint(i.State, " ", strings.Replace(i.Metadata.Name, pod.Metadata.Name, "POD", 1), " ", i.Metadata.Namespace, " ", i.Metadata.Attempt))
		for _, marks := range []map[string]string{i.Labels, i.Annotations} {
			for _, key := range slices.Sorted(maps.Keys(marks)) {
				switch {
				case strings.HasPrefix(key, "deckhand/"):
				case key == "io.kubernetes.pod.uid", key == "kubernetes.io/config.seen":
					view = append(view, key)
				default:
					view = append(view, key+"="+strings.Replace(marks[key], pod.Metadata.Name, "POD", 1))
				}
			}
		}
	}
	return view
}
