// Package lab runs a test against the real agent, a real containerd and, if it
// asks, a real control plane, all on a throw-away host of its own.
//
// It needs root, bin/deckhand, and the programs that the script "install"
// provides or names. A missing one fails the test. $RELEASE names the release
// of Kubernetes, and $CONTAINERD an older one of containerd, as they do for that
// script. $RUNC names a program in runc's place, such as crun.
package lab

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	// NodeName is that of the throw-away host.
	NodeName = "node"
	// NodeIP is its address.
	NodeIP = "10.99.0.1"
	// RootDir is the agent's root folder.
	RootDir = "/var/lib/kubelet"
	// RuntimeEndpoint is containerd's.
	RuntimeEndpoint = "unix:///run/containerd/containerd.sock"
	// Image holds busybox, and runs until it is told to stop.
	Image = "lab.test/busybox:1"

	insideVariable = "DECKHAND_LAB_TEST"
	stepTimeout    = 90 * time.Second
)

// Options describe a lab.
type Options struct {
	// Cluster starts etcd, the API server and the controller manager. There is
	// no scheduler: pods name their node.
	Cluster bool
	// Joinable, with Cluster, runs no agent on the lab's own host. It adds a
	// scheduler, and all that [Lab.Join] needs.
	Joinable bool
	// Bare runs nothing on the lab's own host: the test calls [Lab.StartRuntime], or brings up further machines.
	Bare bool
	// FakeRuntime runs test/fakeruntime in containerd's place: pods have no processes.
	FakeRuntime bool
	// BundledRuntime runs deckhand-containerd in containerd's place, on further machines too.
	BundledRuntime bool
	// RuntimeFlags are further flags for the bundled runtime, on further machines too.
	RuntimeFlags []string
	// Agent names another program than deckhand, such as the kubelet.
	Agent string
	// Programs is a folder of the checkout with another build of deckhand and the bundled runtime, which the lab starts with.
	Programs string
	// APIFlags are further flags for the API server.
	APIFlags []string
	// Config holds further lines for the agent's KubeletConfiguration.
	Config string
}

// A Lab is one running node. Its methods fail the test on any error.
type Lab struct {
	// Dir is a folder for the test's own files.
	Dir               string
	Agent, Containerd *Daemon
	APIServer         *Daemon // nil without a cluster
	Controllers       *Daemon // the controller manager; nil without a cluster

	t            testing.TB
	bundled      bool
	runtimeFlags []string
	machines     []*Lab
	programs     string        // empty for those on PATH
	patience     time.Duration // zero for stepTimeout
	// For a further machine: where its files are, what runs a program there, and its addresses.
	root               string
	enter              []string
	address, podSubnet string
}

// Run starts the calling test or benchmark again in new namespaces, and there
// calls body once the node is ready. So it must be all that the test does,
// after an optional t.Parallel.
func Run(t testing.TB, options Options, body func(*Lab)) {
	t.Helper()
	if os.Getenv(insideVariable) != t.Name() {
		isolate(t)
		return
	}
	l := &Lab{t: t, Dir: "/var/lib/lab", bundled: options.BundledRuntime, runtimeFlags: options.RuntimeFlags}
	if options.Programs != "" {
		l.programs = filepath.Join(checkout(), options.Programs)
	}
	l.must(os.Mkdir(l.Dir, 0o750))
	if !options.FakeRuntime {
		l.requireSeccomp()
	}
	if options.Bare {
		body(l)
		return
	}
	if options.Joinable {
		l.startControlPlane(options.APIFlags)
		l.allowJoining()
		body(l)
		return
	}
	if options.FakeRuntime {
		l.Containerd = l.Spawn("fakeruntime", strings.TrimPrefix(RuntimeEndpoint, "unix://"))
	} else {
		l.StartRuntime()
	}
	if options.Cluster {
		l.startControlPlane(options.APIFlags)
	}
	l.startAgent(options)
	body(l)
}

// checkout returns the repository's root. A test runs in its package's folder,
// and every package that uses the lab lies two folders below the root.
func checkout() string {
	root, _ := filepath.Abs("../..") // It fails only if the working directory was removed.
	return root
}

func isolate(t testing.TB) {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	only := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	argv, passed := []string{self, "-test.v", "-test.run=^$", "-test.benchtime=1x", "-test.bench=" + only}, " ns/op"
	if test, ok := t.(*testing.T); ok {
		var timeout time.Duration // The inner test's ends first, so that its stacks are shown.
		if deadline, limited := test.Deadline(); limited {
			timeout = time.Until(deadline) * 9 / 10
		}
		argv, passed = []string{self, "-test.v", "-test.timeout=" + timeout.String(), "-test.run=" + only}, "--- PASS: "+t.Name()+" "
	}
	cmd := exec.CommandContext(t.Context(), filepath.Join(checkout(), "test/lab/isolate"), argv...)
	bin := filepath.Join(checkout(), "bin")
	// The lab's network has no way out, so a proxy could only get in the way.
	cmd.Env = append(os.Environ(), insideVariable+"="+t.Name(), "NO_PROXY=*", "no_proxy=*",
		"PATH="+strings.Join([]string{bin + "/tools/containerd-" + os.Getenv("CONTAINERD"), bin + "/tools", bin,
			bin + "/tools/kubernetes-" + os.Getenv("RELEASE") + "/bin", bin + "/tools/kubernetes/bin", os.Getenv("PATH")}, ":"))
	output, err := cmd.CombinedOutput()
	if err != nil || !strings.Contains(string(output), passed) {
		t.Fatalf("in the lab: %v\n%s", err, output)
	}
	if testing.Verbose() {
		t.Logf("%s", output)
	}
}

func (l *Lab) must(err error) {
	l.t.Helper()
	if err != nil {
		l.t.Fatal(err)
	}
}

// Write replaces a file in one step, making its folder.
func (l *Lab) Write(path, text string) {
	l.t.Helper()
	path = l.root + path
	hidden := filepath.Join(filepath.Dir(path), "."+filepath.Base(path))
	l.must(os.MkdirAll(filepath.Dir(path), 0o750))
	l.must(os.WriteFile(hidden, []byte(text), 0o600))
	l.must(os.Rename(hidden, path))
}

// Within returns the lab with another time limit for a program that it runs.
func (l *Lab) Within(limit time.Duration) *Lab {
	patient := *l
	patient.patience = limit
	return &patient
}

// Try runs a program, and returns its trimmed output. An error holds what it complained of.
func (l *Lab) Try(argv ...string) (string, error) {
	ctx, cancel := context.WithTimeout(l.t.Context(), cmp.Or(l.patience, stepTimeout))
	defer cancel()
	var complaints strings.Builder
	whole := slices.Concat(l.enter, argv)
	cmd := exec.CommandContext(ctx, whole[0], whole[1:]...)
	cmd.WaitDelay = time.Second
	cmd.Stderr = &complaints
	output, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", strings.Join(argv, " "), err, &complaints)
	}
	return strings.TrimSpace(string(output)), err
}

// Do runs a program that must succeed, and returns its trimmed output.
func (l *Lab) Do(argv ...string) string {
	l.t.Helper()
	output, err := l.Try(argv...)
	l.must(err)
	return output
}

// Until waits for a condition, which what describes.
func (l *Lab) Until(what string, holds func() bool) {
	l.t.Helper()
	for began := time.Now(); !holds(); time.Sleep(100 * time.Millisecond) {
		if time.Since(began) > stepTimeout {
			l.t.Fatalf("waited %v in vain for %s", stepTimeout, what)
		}
	}
}

// UntilSucceeds waits for a program to succeed.
func (l *Lab) UntilSucceeds(argv ...string) {
	l.t.Helper()
	l.Until(strings.Join(argv, " "), func() bool {
		_, err := l.Try(argv...)
		return err == nil
	})
}
