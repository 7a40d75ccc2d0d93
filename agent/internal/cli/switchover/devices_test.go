package switchover

import (
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/cli/doctor"
	"deckhand/agent/internal/kubeletstate"
)

// In this checkpoint, the container c of gpuPod has a device.
const (
	deviceCheckpointDir = "../../kubeletstate/testdata/kubelet-1.34-busy"
	gpuPod              = "c1acda7e-91fa-4b78-813c-6c40c20f0834"
)

func restartedContainers() []*api.Container {
	return []*api.Container{
		containerOf("current", gpuPod, "c", stateRunning), containerOf("earlier", gpuPod, "c", stateExited),
		containerOf("a", gpuPod, "plain", stateRunning), containerOf("b", gpuPod, "plain", stateExited),
		containerOf("c", "other", "c", stateRunning), containerOf("d", "other", "c", stateExited),
	}
}

func TestOnlyExitedNamesakesOfARunningDeviceHolderAreRemoved(t *testing.T) {
	holders, err := kubeletstate.DeviceHolders(deviceCheckpointDir)
	if err != nil {
		t.Fatal(err)
	}
	all := restartedContainers()
	if got := earlierContainers(holders, all); len(got) != 1 || got[0].GetId() != "earlier" {
		t.Errorf("it would remove %q", got)
	}
	if got := earlierContainers(holders, all[1:]); len(got) > 0 {
		t.Errorf("with none running, it would remove %q", got)
	}
}

func TestARemovalIsAnnounced(t *testing.T) {
	for to, condition := range map[Agent]string{Kubelet: "", Deckhand: "if the switch fails and returns, "} {
		p := preparation{Switch: &Switch{To: to}}
		p.announceRemovals([]kubeletstate.DeviceHolder{{Pod: gpuPod, Container: "c"}}, listing{containers: restartedContainers()})
		want := "default/" + gpuPod + ": " + condition + "an exited instance of its container c will be removed, to keep the kubelet from failing the pod"
		if len(p.findings) != 1 || p.findings[0].Severity != doctor.Warn || p.findings[0].Detail != want {
			t.Errorf("on the way to %s it found %+v", to, p.findings)
		}
	}
}

func TestAContainerThatIsGoneCountsAsRemoved(t *testing.T) {
	for code, wantErr := range map[codes.Code]bool{codes.OK: false, codes.NotFound: false, codes.Internal: true} {
		runtime := &fakeRuntime{listing: listing{containers: restartedContainers()}, removeErr: grpcstatus.Error(code, "no")}
		removed, err := removeEarlierContainers(t.Context(), runtime.serve(t), deviceCheckpointDir)
		if (err != nil) != wantErr || slices.Equal(removed, []string{"the exited container c of default/" + gpuPod + " (earlier)"}) == wantErr {
			t.Errorf("%v: got %q, %v", code, removed, err)
		}
	}
}

func TestAPodWhoseDeviceHolderDoesNotRun(t *testing.T) {
	ready := []*api.PodSandbox{{Labels: labelsOf("p"), State: api.PodSandboxState_SANDBOX_READY}}
	stopped := []*api.PodSandbox{{Labels: labelsOf("p"), State: api.PodSandboxState_SANDBOX_NOTREADY}}
	runs, exited := containerOf("1", "p", "gpu", stateRunning), containerOf("2", "p", "gpu", stateExited)
	crashing := listing{[]*api.Container{exited}, ready}
	back := Switch{To: Kubelet}
	for name, tc := range map[string]struct {
		plan   Switch
		listed listing
		want   []doctor.Severity
	}{
		"it runs":                {back, listing{[]*api.Container{exited, runs}, ready}, nil},
		"its pod has ended":      {back, listing{[]*api.Container{exited}, stopped}, nil},
		"its pod has gone":       {back, listing{}, nil},
		"another container runs": {back, listing{[]*api.Container{exited, containerOf("3", "p", "app", stateRunning)}, ready}, []doctor.Severity{doctor.Fail}},
		"no container runs":      {back, crashing, []doctor.Severity{doctor.Fail}},
		"in a second sandbox":    {back, listing{nil, slices.Concat(stopped, ready)}, []doctor.Severity{doctor.Fail}},
		"on the way to Deckhand": {Switch{To: Deckhand}, crashing, []doctor.Severity{doctor.Warn}},
		"the flag names its pod": {Switch{To: Kubelet, MayRestart: []string{"default/*"}}, crashing, []doctor.Severity{doctor.Warn}},
	} {
		p := &preparation{Switch: &tc.plan}
		p.checkDeviceHolders([]kubeletstate.DeviceHolder{{Pod: "p", Container: "gpu"}}, tc.listed)
		if !slices.EqualFunc(p.findings, tc.want, func(f doctor.Finding, want doctor.Severity) bool {
			return f.Severity == want && strings.HasPrefix(f.Detail, "default/p: ")
		}) {
			t.Errorf("%s: it found %+v, want %v", name, p.findings, tc.want)
		}
	}
}
