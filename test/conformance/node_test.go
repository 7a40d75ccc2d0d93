//go:build conformance

package conformance

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"deckhand/test/lab"
)

// nodeConfig is the base to which the node suite adds its own settings. Its tests call the agent without credentials.
const nodeConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
readOnlyPort: 10255
cgroupRoot: /
serializeImagePulls: false # Else every pull waits while one test tries a registry that does not exist.
clusterDomain: cluster.local
` + lab.HostSettings

// runOnOneNode runs the node suite, which starts an API server and the agent itself.
func runOnOneNode(t *testing.T, options lab.Options, run settings) {
	options.Bare = true
	lab.Run(t, options, func(l *lab.Lab) {
		defer l.Do("sh", "-c", `cat /var/log/deckhand-containerd.*.log >"$0/runtimes.log"`, run.out)
		realImages := serveImages(t, l, run.suite)
		usePackagedPrograms(t)
		l.StartRuntime()
		pullFromMirror(l)
		// The suite starts the agent as a unit if it finds systemd's programs, and this host runs no systemd.
		for _, name := range []string{"systemd-run", "systemctl", "journalctl"} {
			if program, err := exec.LookPath(name); err == nil {
				l.Do("mount", "--bind", os.DevNull, program)
			}
		}
		// It runs the program named kubelet in its own folder.
		l.Do("sh", "-ec", `cp "$(command -v "$1")" "$0"; ln -s "$(command -v "$2")" "$0/kubelet"`, l.Dir, run.suite, run.agent)
		l.Write("/run/node.yaml", nodeConfig)
		runSuite(t, run, realImages, "One node, with "+run.agent+" on the bundled runtime", filepath.Join(l.Dir, run.suite),
			"--node-name="+lab.NodeName, "--kubelet-flags=--node-ip="+lab.NodeIP, "--kubelet-config-file=/run/node.yaml",
			"--container-runtime-endpoint="+lab.RuntimeEndpoint, "--dns-domain=cluster.local", "--prepull-images=false", "--report-dir="+run.out)
	})
}
