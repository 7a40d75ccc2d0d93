//go:build conformance

package conformance

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// The programs that hold Kubernetes' tests.
const (
	clusterSuite = "e2e.test"
	nodeSuite    = "e2e_node.test"
)

type settings struct {
	release, agent, suite string
	// out is the folder for logs and results.
	out string
	// ginkgoFlags pick the tests, and say how to run them.
	ginkgoFlags []string
}

func readSettings(t *testing.T) settings {
	// A test with a Feature label needs more than a default cluster, and a Disruptive one needs SSH.
	sets := map[string]struct{ suite, labels string }{
		"conformance": {clusterSuite, "Conformance"},
		"wider":       {clusterSuite, "(sig-node || sig-storage) && !Conformance && Feature: isEmpty && !Disruptive && !Flaky"},
		"all":         {clusterSuite, ""},
		"node":        {nodeSuite, "NodeConformance"},
	}
	name := cmp.Or(os.Getenv("SET"), "conformance")
	set, known := sets[name]
	if !known {
		t.Fatalf("SET is %q; use conformance, wider, all or node", name)
	}
	run := settings{release: os.Getenv("RELEASE"), agent: cmp.Or(os.Getenv("AGENT"), "deckhand"), suite: set.suite}
	if run.release == "" {
		t.Fatal("RELEASE is not set; run make conformance")
	}
	run.out = cmp.Or(os.Getenv("OUT"), "bin/conformance")
	if !filepath.IsAbs(run.out) {
		checkout, err := filepath.Abs("../..")
		check(t, err)
		run.out = filepath.Join(checkout, run.out)
	}
	run.ginkgoFlags = []string{"--label-filter=" + set.labels, "--procs=" + cmp.Or(os.Getenv("JOBS"), "8"), "--timeout=" + cmp.Or(os.Getenv("TIMEOUT"), "6h")}
	for flag, variable := range map[string]string{"--focus=": "FOCUS", "--skip=": "SKIP"} {
		if pattern := os.Getenv(variable); pattern != "" {
			run.ginkgoFlags = append(run.ginkgoFlags, flag+pattern)
		}
	}
	return run
}

// runSuite describes the set-up and its nodes in resultsFile, and runs a suite's program with the given flags.
// Ginkgo runs the serial tests last, and alone.
func runSuite(t *testing.T, run settings, realImages bool, nodes, program string, suiteFlags ...string) {
	images := "stand-ins"
	if realImages {
		images = "real"
	}
	summary := []string{
		fmt.Sprintf("Kubernetes %s; images: %s; Ginkgo's flags: %q", run.release, images, run.ginkgoFlags),
		nodes,
	}
	text, err := os.ReadFile(leftOutFile)
	check(t, err)
	omissions, err := parseOmissions(text, realImages)
	check(t, err)
	flags := append([]string{"-v", "--no-color", "--silence-skips", "--output-dir=" + run.out, "--json-report=" + reportFile}, run.ginkgoFlags...)
	for _, o := range omissions {
		if o.hostCanRun(t.Context()) || run.agent == "kubelet" && o.KubeletFails != "" { // So the reason can be checked again.
			continue
		}
		flags = append(flags, "--skip="+o.pattern())
		summary = append(summary, fmt.Sprintf("Left out of every set: %s%s, since %s", o.Test, o.Then, o.reason()))
	}

	check(t, os.WriteFile(filepath.Join(run.out, resultsFile), []byte(strings.Join(summary, "\n")+"\n"), 0o600))

	log, err := os.Create(filepath.Join(run.out, "suite.log"))
	check(t, err)
	ginkgo := exec.CommandContext(t.Context(), "ginkgo", slices.Concat(flags, []string{program, "--"}, suiteFlags)...)
	ginkgo.Stdout, ginkgo.Stderr = log, log
	check(t, ginkgo.Start())
	_ = ginkgo.Wait() // The report has the verdict.
	check(t, log.Close())
}
