//go:build conformance

// Package conformance runs Kubernetes' own suites, unchanged: the end-to-end one on a cluster of two nodes,
// and the node suite on one. It also runs cri-tools' suite on the bundled runtime.
// docs/developers/testing.md lists the environment variables that steer it.
package conformance

import (
	"cmp"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"deckhand/test/lab"
)

const (
	// imageHost is the registry that the suite's images name.
	imageHost = "registry.k8s.io"
	// mirror is where the nodes get them from. Port 5000 is for the registry that some tests start.
	mirror = lab.NodeIP + ":15000"

	// The test runs twice, outside the lab and then in it. The first run sets one of these for the second.
	relayVariable  = "DECKHAND_CONFORMANCE_RELAY"
	layersVariable = "DECKHAND_CONFORMANCE_LAYERS"
)

func TestKubernetesOwnSuite(t *testing.T) {
	run := readSettings(t)
	outside := os.Getenv(relayVariable)+os.Getenv(layersVariable) == ""
	if outside {
		check(t, os.MkdirAll(run.out, 0o750))
		for _, name := range []string{reportFile, resultsFile} { // An earlier run's must not pass for this one's.
			check(t, os.RemoveAll(filepath.Join(run.out, name)))
		}
		chooseImages(t, run.release)
		t.Logf("To watch the tests, follow %s/suite.log.", run.out)
	}
	handler, err := filepath.Abs("test-handler.toml")
	check(t, err)
	options := lab.Options{BundledRuntime: true, RuntimeFlags: []string{"--overrides=" + handler}}
	if run.suite == nodeSuite {
		runOnOneNode(t, options, run)
	} else {
		runOnCluster(t, options, run)
	}
	if outside {
		judge(t, run.out)
	}
}

// chooseImages prepares the real images if their registry answers, and else the stand-ins.
func chooseImages(t *testing.T, release string) {
	if address := cmp.Or(os.Getenv("REGISTRY"), "https://"+imageHost); address != "none" {
		registry, err := url.Parse(address)
		if err != nil || registry.Host == "" {
			t.Fatalf("REGISTRY is %q; give a URL such as https://%s, or none", address, imageHost)
		}
		if err = reach(registry); err == nil {
			t.Logf("Using the real images, from %s.", registry.Redacted())
			t.Setenv(relayVariable, relayOutside(t, registry))
			return
		}
		t.Logf("There is no registry: %v", err)
	}
	t.Log("Using stand-ins for the images.")
	t.Setenv(layersVariable, buildLayers(t, release))
}

// serveImages serves at the mirror what chooseImages has prepared.
func serveImages(t *testing.T, l *lab.Lab, suite string) (realImages bool) {
	if socket := os.Getenv(relayVariable); socket != "" {
		serve(t, "tcp", mirror, relayInside(socket))
		return true
	}
	serve(t, "tcp", mirror, standInRegistry(t, standInsFor(strings.Fields(l.Do(suite, "--list-images"))), os.Getenv(layersVariable)))
	return false
}

func pullFromMirror(node *lab.Lab) {
	node.Write(lab.Registries+"/"+imageHost+"/hosts.toml", fmt.Sprintf("server = %q\n", "http://"+mirror))
}

// usePackagedPrograms makes the nodes run the agent, the runtime and its plugins from the tree that the packages hold.
func usePackagedPrograms(t *testing.T) {
	stage, err := filepath.Abs("../../bin/stage")
	check(t, err)
	_, err = os.Stat(stage + "/bin/deckhand")
	check(t, err)
	t.Setenv("PATH", stage+"/bin:"+stage+"/lib/deckhand:"+os.Getenv("PATH"))
}
