package device

import (
	"context"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"deckhand/internal/sleep"
)

const gpu v1.ResourceName = "example.com/gpu"

// A slowPlugin takes an hour over each call.
type slowPlugin struct {
	api.DevicePluginClient
	annotation string
}

func afterAnHour[T any](ctx context.Context, reply *T) (*T, error) {
	if !sleep.For(ctx, time.Hour) {
		return nil, status.FromContextError(ctx.Err()).Err()
	}
	return reply, nil
}

func (slowPlugin) GetDevicePluginOptions(ctx context.Context, _ *api.Empty, _ ...grpc.CallOption) (*api.DevicePluginOptions, error) {
	return afterAnHour(ctx, &api.DevicePluginOptions{GetPreferredAllocationAvailable: true})
}

func (slowPlugin) GetPreferredAllocation(ctx context.Context, _ *api.PreferredAllocationRequest, _ ...grpc.CallOption) (*api.PreferredAllocationResponse, error) {
	return afterAnHour(ctx, &api.PreferredAllocationResponse{})
}

func (p slowPlugin) Allocate(ctx context.Context, _ *api.AllocateRequest, _ ...grpc.CallOption) (*api.AllocateResponse, error) {
	return afterAnHour(ctx, &api.AllocateResponse{ContainerResponses: []*api.ContainerAllocateResponse{{Annotations: map[string]string{"k": p.annotation}}}})
}

func registryWith(t *testing.T, client slowPlugin) *Registry {
	r, p := NewRegistry(Options{}), &plugin{DevicePluginClient: client, list: List{Presence: Present}}
	var err error
	p.options, err = getOptions(t.Context(), p)
	if err != nil {
		t.Fatal(err)
	}
	r.plugins[gpu] = []*plugin{p}
	return r
}

func TestSlowPluginIsWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := registryWith(t, slowPlugin{})
		if _, err := r.GetPreferredAllocation(t.Context(), gpu, nil, nil, 1); err != nil {
			t.Error(err)
		}
		if _, err := r.Allocate(t.Context(), gpu, nil); err != nil {
			t.Error(err)
		}
	})
}

func TestOversizedAnnotationsAreRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := registryWith(t, slowPlugin{annotation: strings.Repeat("x", maxAnnotationBytes)})
		if _, err := r.Allocate(t.Context(), gpu, nil); err == nil || !strings.Contains(err.Error(), "the limit is 262144") {
			t.Errorf("got %v", err)
		}
	})
}

func TestLargeResponseIsAddedOnceAndTheContainersOwnWins(t *testing.T) {
	const count = 50_000
	response := &AllocateResponse{Env: map[string]string{}}
	for i := range 2 * count {
		name := strconv.Itoa(i % count)
		response.Env[name] = "plugin"
		response.Mounts = append(response.Mounts, Mount{Host: "plugin", Container: name})
		response.Nodes, response.CDI = append(response.Nodes, Node{Container: name}), append(response.CDI, name)
	}
	config := &cri.ContainerConfig{Mounts: []*cri.Mount{{HostPath: "own", ContainerPath: "7"}}}
	response.AddTo(config)
	if got := [4]int{len(config.Envs), len(config.Mounts), len(config.Devices), len(config.CDIDevices)}; got != [4]int{count, count, count, count} || config.Mounts[0].HostPath != "own" {
		t.Errorf("it has %v variables, mounts, devices and CDI devices; the first mount is %v", got, config.Mounts[0])
	}
}
