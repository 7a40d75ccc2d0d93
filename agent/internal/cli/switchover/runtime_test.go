package switchover

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/config/configtest"
	"deckhand/agent/internal/podstate"
)

const (
	stateRunning = api.ContainerState_CONTAINER_RUNNING
	stateExited  = api.ContainerState_CONTAINER_EXITED
)

// labelsOf names a pod in the namespace default, whose UID is its name.
func labelsOf(pod string) map[string]string {
	return map[string]string{podstate.LabelPodUID: pod, podstate.LabelPodNamespace: "default", podstate.LabelPodName: pod}
}

func containerOf(id, pod, name string, state api.ContainerState) *api.Container {
	return &api.Container{Id: id, PodSandboxId: pod, Labels: labelsOf(pod), Metadata: &api.ContainerMetadata{Name: name}, State: state}
}

type fakeRuntime struct {
	api.UnimplementedRuntimeServiceServer
	listing
	exitCodes map[string]int32 // by id
	removeErr error
}

func (r *fakeRuntime) ListContainers(context.Context, *api.ListContainersRequest) (*api.ListContainersResponse, error) {
	return &api.ListContainersResponse{Containers: r.containers}, nil
}

func (r *fakeRuntime) ListPodSandbox(context.Context, *api.ListPodSandboxRequest) (*api.ListPodSandboxResponse, error) {
	return &api.ListPodSandboxResponse{Items: r.sandboxes}, nil
}

func (r *fakeRuntime) ContainerStatus(_ context.Context, request *api.ContainerStatusRequest) (*api.ContainerStatusResponse, error) {
	return &api.ContainerStatusResponse{Status: &api.ContainerStatus{ExitCode: r.exitCodes[request.GetContainerId()]}}, nil
}

func (r *fakeRuntime) RemoveContainer(context.Context, *api.RemoveContainerRequest) (*api.RemoveContainerResponse, error) {
	return &api.RemoveContainerResponse{}, r.removeErr
}

// serve returns the runtime's endpoint.
func (r *fakeRuntime) serve(t *testing.T) string {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	api.RegisterRuntimeServiceServer(server, r)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return "unix://" + socket
}

// standalone returns a node that has this runtime, no cluster and no health port.
func (r *fakeRuntime) standalone(t *testing.T) *node {
	cfg := configtest.New(t, "healthzPort: 0")
	cfg.ContainerRuntimeEndpoint, cfg.StaticPodPath = r.serve(t), t.TempDir()
	return &node{cfg: cfg}
}

func TestCrashLoopsAndKillsAreSeen(t *testing.T) {
	again := containerOf("again", "a", "c", stateRunning)
	again.Metadata.Attempt, again.CreatedAt = 1, time.Now().UnixNano()
	runtime := &fakeRuntime{exitCodes: map[string]int32{"killed": 137}, listing: listing{containers: []*api.Container{
		containerOf("steady", "b", "c", stateRunning), containerOf("crashed", "a", "c", stateExited), again,
		containerOf("killed", "job", "c", stateExited), containerOf("done", "job", "d", stateExited),
	}}}
	var seen observation
	runtime.standalone(t).observe(t.Context(), &seen, []Container{{ID: "killed", MayFinish: true}, {ID: "done", MayFinish: true}, {ID: "gone", MayFinish: true}})
	want := []Container{{ID: "again", Name: "c", Pod: "default/a", PodUID: "a", unsteady: true}, {ID: "steady", Name: "c", Pod: "default/b", PodUID: "b"}}
	if seen.err != nil || !slices.Equal(seen.running, want) || !slices.Equal(seen.killed, []string{"killed"}) {
		t.Errorf("it saw %+v running and %q killed: %v", seen.running, seen.killed, seen.err)
	}
}

func TestAnInitContainerMayFinishWithNoCluster(t *testing.T) {
	const pod = "web-node1"
	runtime := &fakeRuntime{listing: listing{containers: []*api.Container{containerOf("app", pod, "app", stateRunning), containerOf("init", pod, "init", stateRunning)}}}
	n := runtime.standalone(t)
	text := "apiVersion: v1\nkind: Pod\nmetadata: {name: web}\nspec: {initContainers: [{name: init, image: i}], containers: [{name: app, image: i}]}\n"
	if err := os.WriteFile(filepath.Join(n.cfg.StaticPodPath, "web.yaml"), []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	var before, after observation
	n.observe(t.Context(), &before, nil)
	keep := before.toKeep(nil)

	ended := &fakeRuntime{listing: listing{containers: []*api.Container{containerOf("app", pod, "app", stateExited), containerOf("init", pod, "init", stateExited)}}}
	n.cfg.ContainerRuntimeEndpoint = ended.serve(t)
	n.observe(t.Context(), &after, keep)
	if got := after.lost(keep); len(keep) != 2 || !slices.Equal(got, []string{"container app of default/web-node1 has stopped"}) {
		t.Errorf("of %+v, it counts as lost %q", keep, got)
	}
}
