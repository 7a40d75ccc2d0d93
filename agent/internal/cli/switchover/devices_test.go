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
	var p preparation
	p.announceRemovals([]kubeletstate.DeviceHolder{{Pod: gpuPod, Container: "c"}}, listing{containers: restartedContainers()})
	want := "default/" + gpuPod + ": to keep the kubelet from failing it, an exited instance of its container c will be removed"
	if len(p.findings) != 1 || p.findings[0].Severity != doctor.Warn || p.findings[0].Detail != want {
		t.Errorf("it found %+v", p.findings)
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

func TestAPodWhoseDeviceHolderHasEndedNeedsTheFlag(t *testing.T) {
	holders := []kubeletstate.DeviceHolder{{Pod: "a", Container: "app"}, {Pod: "b", Container: "init"}, {Pod: "c", Container: "init"}, {Pod: "finished", Container: "app"}}
	p := &preparation{Switch: &Switch{MayRestart: []string{"ns/c"}}}
	p.checkDeviceHolders(holders, []Container{{Pod: "ns/a", PodUID: "a", Name: "app"}, {Pod: "ns/b", PodUID: "b", Name: "app"}, {Pod: "ns/c", PodUID: "c", Name: "app"}})
	if len(p.findings) != 1 || !strings.HasPrefix(p.findings[0].Detail, "ns/b: the kubelet may fail it") {
		t.Errorf("it found %+v", p.findings)
	}
}
