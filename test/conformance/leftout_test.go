package conformance

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"testing"

	"sigs.k8s.io/yaml"
)

const leftOutFile = "left-out.yaml"

// An omission is an entry of leftOutFile, which explains its fields.
type omission struct {
	Test         string `json:"test"`
	Then         string `json:"then"`
	Image        string `json:"image"`
	KubeletFails string `json:"kubeletFails"`
	Unless       string `json:"unless"`
}

func (o omission) pattern() string { return regexp.QuoteMeta(o.Test) + o.Then }

// hostCanRun reports whether the entry's cause is absent from this host.
func (o omission) hostCanRun(ctx context.Context) bool {
	return o.Unless != "" && exec.CommandContext(ctx, "sh", "-c", o.Unless).Run() == nil
}

func (o omission) reason() string {
	if o.Image != "" {
		return "there is no stand-in for " + o.Image
	}
	return "the kubelet fails it too: " + o.KubeletFails
}

// parseOmissions returns the entries that apply to a run with real images, or to one with stand-ins.
func parseOmissions(text []byte, realImages bool) ([]omission, error) {
	var all, applying []omission
	if err := yaml.UnmarshalStrict(text, &all); err != nil {
		return nil, fmt.Errorf("%s: %w", leftOutFile, err)
	}
	for i, o := range all {
		if o.Test == "" || (o.Image == "") == (o.KubeletFails == "") {
			return nil, fmt.Errorf("%s: entry %d needs test, and either image or kubeletFails", leftOutFile, i+1)
		}
		if o.Image == "" || !realImages {
			applying = append(applying, o)
		}
	}
	return applying, nil
}

func TestEveryTestThatIsLeftOutHasAnAllowedReason(t *testing.T) {
	text, err := os.ReadFile(leftOutFile)
	check(t, err)
	_, err = parseOmissions(text, false)
	check(t, err)
	for _, bad := range []string{"[{test: a}]", "[{image: a}]", "[{test: a, flaky: often}]", "[{test: a, image: b, kubeletFails: c}]"} {
		if _, err := parseOmissions([]byte(bad), false); err == nil {
			t.Errorf("%s is accepted", bad)
		}
	}
}

func TestRealImagesBringBackTheTestsThatNeedThem(t *testing.T) {
	got, err := parseOmissions([]byte("[{test: a, image: x}, {test: b, kubeletFails: z}]"), true)
	if err != nil || len(got) != 1 || got[0].Test != "b" {
		t.Errorf("left out %v (%v), want only b", got, err)
	}
}

func TestOnlyAHostThatPassesItsCheckRunsATest(t *testing.T) {
	for command, want := range map[string]bool{"true": true, "false": false, "": false} {
		if got := (omission{Unless: command}).hostCanRun(t.Context()); got != want {
			t.Errorf("with unless %q it runs: %v, want %v", command, got, want)
		}
	}
}

func TestAnEntryNamesItsTestsLiterallyAndThenByAPattern(t *testing.T) {
	pattern := regexp.MustCompile(omission{Test: "[a] b", Then: " (c|d)"}.pattern())
	for name, want := range map[string]bool{"x [a] b d": true, "[a] b e": false, "a b c": false} {
		if got := pattern.MatchString(name); got != want {
			t.Errorf("%q is left out: %v, want %v", name, got, want)
		}
	}
}
