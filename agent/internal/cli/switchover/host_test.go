package switchover

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/config/configtest"
	"deckhand/agent/internal/podstate"
)

func TestTheDropInKeepsVariablesAndQuotesTheRest(t *testing.T) {
	got := dropIn("/usr/bin/deckhand", "/data/k $1", []string{"$KUBELET_ARGS", "--ip=${IP}", "--eviction-hard=nodefs.available<10%", "a b", `"\`, "", ";", "x\nExecStop=y"})
	for _, want := range []string{
		"\nExecStart=\nExecStart=" + agentLink + ` $KUBELET_ARGS --ip=${IP} --eviction-hard=nodefs.available<10%% "a b" "\"\\" "" ";" "x\nExecStop=y"` + "\n",
		"\n" + `ExecStopPost=-/usr/bin/deckhand handback "--root-dir=/data/k $$1"` + "\n",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("it lacks %q:\n%s", want, got)
		}
	}
}

// testdata/v1 is what a switch from the kubelet wrote, on a node with two static pods and three others.
func TestARecordOfVersion1Opens(t *testing.T) {
	file := stored()
	file.Path = "testdata/v1/switch.json"
	s, err := file.Peek()
	if err != nil || s.To != Deckhand || s.Phase != Verifying || s.Timeout != 15*time.Minute || len(s.Keep) != 5 || s.Process.agent() != Kubelet ||
		!strings.Contains(s.DropIn, agentLink) || len(s.Kubelet.knownTo("Kubernetes v1.34.3")) != 2 || s.Kubelet.Program != "/usr/bin/kubelet" {
		t.Errorf("got %+v, %v", s, err)
	}
}

func TestThereIsNothingToDoOnlyIfTheWantedAgentIsUp(t *testing.T) {
	for name, tc := range map[string]struct {
		unit unit
		to   Agent
		want string
	}{
		"the other agent":          {unit{execStart: []string{"/absent/kubelet"}, pid: 1}, Deckhand, "<nil>"},
		"back from a crash loop":   {unit{execStart: []string{agentLink}}, Kubelet, "<nil>"},
		"it is up":                 {unit{execStart: []string{agentLink}, pid: 1}, Deckhand, ErrAlready.Error()},
		"it is stopped":            {unit{execStart: []string{"/absent/kubelet"}}, Kubelet, "stopped or keeps exiting"},
		"it is between two exits":  {unit{execStart: []string{agentLink}, pid: 1, restarts: 9, started: time.Now()}, Deckhand, "stopped or keeps exiting"},
		"Deckhand is the only one": {unit{execStart: []string{"/proc/self/exe"}, pid: 1}, Kubelet, "install the kubelet's package"},
	} {
		if got := fmt.Sprint(needsSwitch(tc.unit, tc.to)); !strings.Contains(got, tc.want) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestTheWayBackReadsAConfigurationThatDeckhandRefuses(t *testing.T) {
	t.Chdir(t.TempDir())
	process := Process{Command: []string{"kubelet", "--root-dir=/data/k", "--topology-manager-policy=newer"}, Dir: "."}
	flags, err := process.flags()
	if err != nil {
		t.Fatal(err)
	}
	if _, _, err := flags.Resolve(); err == nil {
		t.Fatal("Deckhand would start")
	}
	if cfg, err := process.config(); err != nil || cfg.RootDir != "/data/k" {
		t.Errorf("got %+v, %v", cfg, err)
	}
}

func TestTheLastAgentsReadyConditionDoesNotCount(t *testing.T) {
	started := time.Now().Add(-time.Minute)
	for _, tc := range []struct {
		version string
		renewed time.Time
		ready   v1.ConditionStatus
		want    string
	}{
		{"v1.34.3+deckhand.1", time.Now(), v1.ConditionTrue, "<nil>"},
		{"v1.34.3+deckhand.1", started.Add(-time.Second), v1.ConditionTrue, "Deckhand is not renewing the node's lease"},
		{"v1.34.3", time.Now(), v1.ConditionTrue, "Deckhand has not written the node's status"},
		{"v1.34.3+deckhand.1", time.Now(), v1.ConditionFalse, "the node is not Ready: no network"},
	} {
		node := &v1.Node{Status: v1.NodeStatus{
			NodeInfo: v1.NodeSystemInfo{KubeletVersion: tc.version}, Conditions: []v1.NodeCondition{{Type: v1.NodeReady, Status: tc.ready, Message: "no network"}},
		}}
		if got := fmt.Sprint(readiness(observation{agent: Deckhand, started: started}, node, tc.renewed, time.Hour)); got != tc.want {
			t.Errorf("got %q, want %q", got, tc.want)
		}
	}
}

func TestEachStaticPodIsKeptOrNeedsTheFlag(t *testing.T) {
	cfg := configtest.New(t, "")
	cfg.NodeName, cfg.StaticPodPath = "n", t.TempDir()
	text := func(metadata string) []byte {
		return []byte("apiVersion: v1\nkind: Pod\nmetadata: {" + metadata + "}\nspec: {containers: [{name: c, image: i}]}\n")
	}
	elsewhere := filepath.Join(t.TempDir(), "ours.yaml")
	errs := []error{os.WriteFile(elsewhere, text("name: ours"), 0o640), os.Symlink(elsewhere, filepath.Join(cfg.StaticPodPath, "ours.yaml"))}
	for file, metadata := range map[string]string{"kubelets.yaml": "name: kubelets", "fixed.yaml": "name: fixed, uid: fixed", "allowed.yaml": "name: allowed", "x.yaml.bak": "name: x"} {
		errs = append(errs, os.WriteFile(filepath.Join(cfg.StaticPodPath, file), text(metadata), 0o600))
	}
	all, err := readManifests(t.Context(), cfg)
	if err := errors.Join(append(errs, err)...); err != nil {
		t.Fatal(err)
	}
	running := []Container{{Pod: "default/api", PodUID: "api", Source: podstate.FromAPI}, {Pod: "default/url-n", PodUID: "url", Source: podstate.FromURL}}
	for _, name := range []string{"kubelets", "fixed", "allowed", "ours", "ours"} {
		running = append(running, Container{Pod: "default/" + name + "-n", PodUID: types.UID(name), Source: podstate.FromFile})
	}
	pins, found := planStaticPods(all, running, all.origins(running[2:3]), []string{"*/allowed-*"})
	want := []string{
		"FAIL " + cfg.StaticPodPath + "/x.yaml.bak is a backup", "FAIL default/url-n: the kubelet would replace or stop it",
		"warn default/allowed-n: the kubelet will replace", "warn default/ours-n: to keep it running",
	}
	if len(found) != len(want) || len(pins) != 1 {
		t.Fatalf("it found %+v, and pins %+v", found, pins)
	}
	for i, f := range found {
		if got := string(f.Severity) + " " + f.Detail; !strings.HasPrefix(got, want[i]) {
			t.Errorf("got %q, want %q", got, want[i])
		}
	}
	err = pins[0].apply()
	edited, readErr := os.ReadFile(elsewhere)
	info, statErr := os.Stat(elsewhere)
	if err := errors.Join(err, readErr, statErr); err != nil || string(edited) != string(text(`"uid": "ours", name: ours`)) || info.Mode() != 0o640 {
		t.Errorf("the linked manifest became %q: %v", edited, err)
	}
}
