//go:build vm

package vm

import (
	"context"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"deckhand/internal/unixgrpc"
)

const resourceName = "example.com/gadget"

// A plugin has one device, on NUMA node 1. It registers once, so a restarted
// agent has to do without it.
type plugin struct {
	api.UnimplementedDevicePluginServer
	allocations atomic.Int32
	watched     atomic.Bool
}

func servePlugin(t *testing.T) *plugin {
	const dir = "/var/lib/kubelet/device-plugins/"
	conn, err := unixgrpc.Client(dir + "kubelet.sock")
	must(t, err)
	defer func() { _ = conn.Close() }()
	// The agent empties the folder before it listens; after a reboot, the old socket is still there.
	until(t, "kubelet.sock", func() bool {
		probe, err := new(net.Dialer).DialContext(t.Context(), "unix", dir+"kubelet.sock")
		return err == nil && probe.Close() == nil
	})
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", dir+"gadget.sock")
	must(t, err)
	p, server := &plugin{}, grpc.NewServer()
	api.RegisterDevicePluginServer(server, p)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	_, err = api.NewRegistrationClient(conn).Register(t.Context(), &api.RegisterRequest{Version: api.Version, Endpoint: "gadget.sock", ResourceName: resourceName})
	must(t, err)
	until(t, "ListAndWatch", p.watched.Load)
	return p
}

func (p *plugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return &api.DevicePluginOptions{}, nil
}

func (p *plugin) ListAndWatch(_ *api.Empty, stream api.DevicePlugin_ListAndWatchServer) error {
	err := stream.Send(&api.ListAndWatchResponse{Devices: []*api.Device{
		{ID: "far", Health: api.Healthy, Topology: &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: 1}}}}}})
	p.watched.Store(true)
	<-stream.Context().Done()
	return err
}

func (p *plugin) Allocate(_ context.Context, request *api.AllocateRequest) (*api.AllocateResponse, error) {
	p.allocations.Add(1)
	return &api.AllocateResponse{ContainerResponses: []*api.ContainerAllocateResponse{{
		Envs:    map[string]string{"DEVICES": strings.Join(request.ContainerRequests[0].DevicesIds, ",")},
		Devices: []*api.DeviceSpec{{HostPath: "/dev/zero", ContainerPath: "/dev/gadget", Permissions: "r"}},
	}}}, nil
}
