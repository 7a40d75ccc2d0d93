//go:build cluster

package cluster

import (
	"fmt"
	"testing"

	"deckhand/test/lab"
)

// A rejected pod's status has fewer fields than a waiting one's, and the API server must accept the step between them.
func TestAPodThatWaitedForAPortInVainTurnsFailed(t *testing.T) {
	lab.Run(t, lab.Options{Cluster: true}, func(l *lab.Lab) {
		const pod = `{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {nodeName: node, hostNetwork: true, terminationGracePeriodSeconds: 600,
  containers: [{name: c, image: %q, command: [sleep, "1000"], ports: [{containerPort: 8080}]}]}}`
		field := func(name, path string) string { return l.Kubectl("get", "pod", name, "--output=jsonpath={"+path+"}") }
		l.Apply(fmt.Sprintf(pod, "holder", lab.Image))
		l.Ready("holder")
		l.Kubectl("delete", "pod", "holder", "--wait=false")
		for _, name := range []string{"first", "second"} {
			l.Apply(fmt.Sprintf(pod, name, lab.Image))
			l.Until(name+" to wait", func() bool { return field(name, ".status.hostIP") != "" })
		}
		l.Kubectl("delete", "pod", "holder", "--grace-period=1")
		l.Ready("first")
		l.Until("the second to be rejected", func() bool { return field("second", ".status.reason") == "NodePorts" })
		if phase := field("second", ".status.phase"); phase != "Failed" {
			t.Errorf("its phase is %s", phase)
		}
	})
}
