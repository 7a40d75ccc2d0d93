package switchover

import (
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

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
	if got := earlierContainers(holders, all); !slices.Equal(got, []string{"earlier"}) {
		t.Errorf("it would remove %q", got)
	}
	if got := earlierContainers(holders, all[1:]); len(got) > 0 {
		t.Errorf("with none running, it would remove %q", got)
	}
}

func TestAContainerThatIsGoneCountsAsRemoved(t *testing.T) {
	for code, wantErr := range map[codes.Code]bool{codes.OK: false, codes.NotFound: false, codes.Internal: true} {
		runtime := &fakeRuntime{listing: listing{containers: restartedContainers()}, removeErr: grpcstatus.Error(code, "no")}
		err := removeEarlierContainers(t.Context(), runtime.serve(t), deviceCheckpointDir)
		if (err != nil) != wantErr {
			t.Errorf("%v: got %v", code, err)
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
