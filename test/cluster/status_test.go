//go:build cluster

package cluster

import (
	"fmt"
	"testing"

	"deckhand/test/lab"
)

// The API server does not let such an init container leave "terminated", and names it in its refusal.
func TestAPodTurnsUnreadyWhileItsFinishedInitContainerRunsAnew(t *testing.T) {
	lab.Run(t, lab.Options{Cluster: true}, func(l *lab.Lab) {
		const script = "if [ -e /data/ran ]; then echo again; sleep 1000; fi; touch /data/ran"
		l.Apply(boundPod("job", "", fmt.Sprintf(`restartPolicy: OnFailure, volumes: [{name: data, emptyDir: {}}],
  initContainers: [{name: init, image: %q, command: [sh, -c, %q], volumeMounts: [{name: data, mountPath: /data}]}]`, lab.Image, script)))
		l.Ready("job")
		sandbox := l.Do(lab.Crictl("pods", "--quiet")...)
		// The agent stops a dying sandbox too, and of two calls that remove its network at once, one can fail.
		l.UntilSucceeds(lab.Crictl("stopp", sandbox)...)
		l.UntilSucceeds("sh", "-c", "grep -rq again /var/log/pods")
		l.Kubectl("patch", "pod", "job", "--patch={\"spec\": {\"activeDeadlineSeconds\": 10000}}")
		l.Until("a status of the edited pod", func() bool {
			return l.Kubectl("get", "pod", "job", `--output=jsonpath={.status.observedGeneration} {.status.conditions[?(@.type=="Ready")].status}`) == "2 False"
		})
	})
}
