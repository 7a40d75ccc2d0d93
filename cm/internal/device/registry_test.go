package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"
	v1 "k8s.io/api/core/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"deckhand/internal/record"
	"deckhand/internal/simulated"
	"deckhand/internal/unixgrpc"
)

// A testNode is a registry whose sockets are in memory, so that it runs in fake time.
type testNode struct {
	*Registry
	t         *testing.T
	dir       string
	sockets   map[string]*bufconn.Listener
	requested atomic.Bool // whether some pod requests every resource
	stop      func()
}

// inFakeTime runs a test on a node that has started.
func inFakeTime(t *testing.T, test func(*testNode)) {
	synctest.Test(t, func(t *testing.T) {
		n := &testNode{t: t, dir: t.TempDir(), sockets: map[string]*bufconn.Listener{}, stop: func() {}}
		n.restart()
		defer func() { n.stop() }()
		test(n)
	})
}

func (n *testNode) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *testNode) checkpoint() string { return filepath.Join(n.dir, "device-plugins.json") }

func (n *testNode) restart() {
	n.stop()
	r := NewRegistry(Options{
		Dir: n.dir, Sockets: n, Names: record.File[[]v1.ResourceName]{Path: n.checkpoint(), Version: 1}, OnChange: func() {},
		UnlessRequested: func(_ v1.ResourceName, forget func()) {
			if !n.requested.Load() {
				forget()
			}
		},
	})
	ctx, cancel := context.WithCancel(n.t.Context())
	n.must(r.Start(ctx, nil))
	done := make(chan error)
	go func() { done <- r.Run(ctx) }()
	n.Registry = r
	n.stop = func() {
		cancel()
		n.must(<-done)
	}
}

func (n *testNode) Listen(_ context.Context, socket string, _ func(string) error) (net.Listener, error) {
	n.sockets[socket] = bufconn.Listen(1 << 16)
	return n.sockets[socket], nil
}

func (n *testNode) Dial(socket string) (simulated.Conn, error) {
	listener := n.sockets[socket]
	return unixgrpc.Client(socket, grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		if listener == nil {
			return nil, os.ErrNotExist
		}
		return listener.DialContext(ctx)
	}))
}

// register makes the call that a plugin makes on kubelet.sock.
func (n *testNode) register(request *api.RegisterRequest) error {
	conn, err := n.Dial(n.socket())
	n.must(err)
	_, err = api.NewRegistrationClient(conn).Register(n.t.Context(), request)
	return errors.Join(err, conn.Close())
}

// expect compares the GPUs with a line such as "present: a b(unhealthy)", once all is quiet.
func (n *testNode) expect(want string) {
	n.t.Helper()
	synctest.Wait()
	got := "unknown"
	if list, known := n.Inventory()[gpu]; known {
		got = map[Presence]string{Expected: "expected:", Present: "present:", Lost: "lost:"}[list.Presence]
		for _, d := range list.Devices {
			got += " " + d.ID
			if d.Nodes != nil {
				got += fmt.Sprint(d.Nodes)
			}
			if !d.Healthy {
				got += "(unhealthy)"
			}
		}
	}
	if got != want {
		n.t.Errorf("the GPUs are %q, want %q", got, want)
	}
}

// A fakePlugin sends each list that it is given. A nil list ends its stream.
type fakePlugin struct {
	api.UnimplementedDevicePluginServer
	name    string
	options *api.DevicePluginOptions
	lists   chan []*api.Device
	calls   chan string
	stop    func()
}

// serve starts a plugin on the socket NAME.sock, and does not register it.
func (n *testNode) serve(name string, options *api.DevicePluginOptions) *fakePlugin {
	p := &fakePlugin{name: name, options: options, lists: make(chan []*api.Device, 1), calls: make(chan string, 8)}
	listener, err := n.Listen(n.t.Context(), filepath.Join(n.dir, name+".sock"), nil)
	n.must(err)
	server := grpc.NewServer()
	api.RegisterDevicePluginServer(server, p)
	go func() { _ = server.Serve(listener) }()
	p.stop = server.Stop
	n.t.Cleanup(p.stop)
	return p
}

// startPlugin starts a plugin with one healthy device of its own name, and registers it on kubelet.sock.
func (n *testNode) startPlugin(name string, options *api.DevicePluginOptions) *fakePlugin {
	p := n.serve(name, options)
	p.lists <- healthy(name)
	n.must(n.register(&api.RegisterRequest{Version: api.Version, Endpoint: name + ".sock", ResourceName: string(gpu)}))
	synctest.Wait()
	return p
}

func healthy(id string) []*api.Device { return []*api.Device{{ID: id, Health: api.Healthy}} }

func (p *fakePlugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return cmp.Or(p.options, &api.DevicePluginOptions{}), nil
}

func (p *fakePlugin) ListAndWatch(_ *api.Empty, stream api.DevicePlugin_ListAndWatchServer) error {
	for {
		select {
		case <-stream.Context().Done():
			return nil
		case list := <-p.lists:
			if list == nil {
				return nil
			}
			if err := stream.Send(&api.ListAndWatchResponse{Devices: list}); err != nil {
				return err
			}
		}
	}
}

func (p *fakePlugin) GetPreferredAllocation(_ context.Context, request *api.PreferredAllocationRequest) (*api.PreferredAllocationResponse, error) {
	r := request.ContainerRequests[0]
	p.calls <- fmt.Sprint("GetPreferredAllocation ", r.AvailableDeviceIDs, r.MustIncludeDeviceIDs, r.AllocationSize)
	return &api.PreferredAllocationResponse{ContainerResponses: []*api.ContainerPreferredAllocationResponse{{DeviceIDs: r.AvailableDeviceIDs[1:]}}}, nil
}

func (p *fakePlugin) Allocate(_ context.Context, request *api.AllocateRequest) (*api.AllocateResponse, error) {
	if slices.Contains(request.ContainerRequests[0].DevicesIds, "broken") {
		return nil, errors.New("on fire")
	}
	return &api.AllocateResponse{ContainerResponses: []*api.ContainerAllocateResponse{{
		Envs:        map[string]string{"PLUGIN": p.name},
		Mounts:      []*api.Mount{{HostPath: "/host", ContainerPath: "/lib", ReadOnly: true}},
		Devices:     []*api.DeviceSpec{{HostPath: "/dev/gpu7", ContainerPath: "/dev/gpu0", Permissions: "rw"}},
		Annotations: map[string]string{"key": "value"},
		CdiDevices:  []*api.CDIDevice{{Name: "example.com/gpu=a"}},
	}}}, nil
}

func (p *fakePlugin) PreStartContainer(_ context.Context, request *api.PreStartContainerRequest) (*api.PreStartContainerResponse, error) {
	p.calls <- fmt.Sprint("PreStartContainer ", request.DevicesIds)
	return &api.PreStartContainerResponse{}, nil
}

func (p *fakePlugin) takeCalls() (calls []string) {
	for len(p.calls) > 0 {
		calls = append(calls, <-p.calls)
	}
	return calls
}

func TestListIsSortedAndHasEachDeviceOnce(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		p := n.startPlugin("a", nil)
		before := n.Inventory()
		p.lists <- []*api.Device{
			{ID: "c", Health: api.Unhealthy},
			{ID: "b", Health: api.Healthy, Topology: &api.TopologyInfo{Nodes: []*api.NUMANode{{ID: 1}, {ID: 0}, {ID: 1}}}},
			{ID: "c", Health: api.Healthy},
		}
		n.expect("present: b[0 1] c(unhealthy)")
		if _, found := before[gpu].Find("a"); !found {
			n.t.Errorf("an inventory that was handed out has changed to %v", before)
		}
	})
}

func TestLostPluginKeepsItsCapacityForTheGracePeriod(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		n.startPlugin("a", nil).stop()
		time.Sleep(capacityGrace - time.Second)
		n.expect("lost: a(unhealthy)")
		time.Sleep(2 * time.Second)
		n.expect("unknown")
		n.restart()
		n.expect("unknown")
	})
}

func TestRequestedResourceIsNotForgotten(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		n.requested.Store(true)
		n.startPlugin("a", nil).stop()
		time.Sleep(3*capacityGrace + time.Second)
		n.expect("lost:")
		n.requested.Store(false)
		time.Sleep(capacityGrace)
		n.expect("unknown")
	})
}

func TestPluginThatComesBackCancelsTheExpiry(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		n.startPlugin("a", nil).stop()
		time.Sleep(capacityGrace / 2)
		n.startPlugin("b", nil)
		time.Sleep(2 * capacityGrace)
		n.expect("present: b")
	})
}

func TestNewestRegistrationServesTheResource(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		old := n.startPlugin("old", nil)
		n.startPlugin("new", nil)
		old.stop()
		n.expect("present: new")
		response, err := n.Allocate(n.t.Context(), gpu, []string{"new"})
		if err != nil || response.Env["PLUGIN"] != "new" {
			n.t.Errorf("Allocate = %+v, %v", response, err)
		}
	})
}

func TestOlderPluginTakesOverWhenARolloutIsUndone(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		old := n.startPlugin("old", nil)
		newer := n.startPlugin("new", nil)
		old.lists <- healthy("changed")
		n.expect("present: new")
		newer.stop()
		n.expect("present: changed")
		response, err := n.Allocate(n.t.Context(), gpu, []string{"changed"})
		if err != nil || response.Env["PLUGIN"] != "old" {
			n.t.Errorf("Allocate = %+v, %v", response, err)
		}
		old.stop()
		n.expect("lost: changed(unhealthy)")
	})
}

func TestOlderPluginServesUntilTheNewerHasListedItsDevices(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		old, slow := n.startPlugin("old", nil), n.serve("slow", nil)
		n.must(n.register(&api.RegisterRequest{Version: api.Version, Endpoint: "slow.sock", ResourceName: string(gpu)}))
		response, err := n.Allocate(n.t.Context(), gpu, []string{"old"})
		if err != nil || response.Env["PLUGIN"] != "old" {
			n.t.Errorf("Allocate = %+v, %v", response, err)
		}
		old.stop()
		n.expect("lost: old(unhealthy)")
		slow.lists <- healthy("slow")
		n.expect("present: slow")
	})
}

func TestListStandsWhileAPluginRegistersAgain(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		n.startPlugin("a", nil)
		n.must(n.register(&api.RegisterRequest{Version: api.Version, Endpoint: "a.sock", ResourceName: string(gpu)}))
		n.expect("present: a")
		_, err := n.Allocate(n.t.Context(), gpu, []string{"a"})
		n.must(err)
	})
}

func TestPluginThatRegistersAgainServesBesideOnesThatCrashOrHang(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		n.startPlugin("a", nil)
		crashed := n.serve("crashed", nil)
		n.must(n.Register(n.t.Context(), string(gpu), filepath.Join(n.dir, "crashed.sock"), "found.sock", []string{api.Version}))
		n.serve("hung", nil)
		for _, endpoint := range []string{"a.sock", "hung.sock"} {
			n.must(n.register(&api.RegisterRequest{Version: api.Version, Endpoint: endpoint, ResourceName: string(gpu)}))
		}
		crashed.stop()
		time.Sleep(time.Minute)
		n.expect("present: a")
		if response, err := n.Allocate(n.t.Context(), gpu, []string{"a"}); err != nil || response.Env["PLUGIN"] != "a" {
			n.t.Errorf("Allocate = %+v, %v", response, err)
		}
	})
}

func TestNewPluginIsExpectedBesideTheSocketOfOneThatCrashed(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		crashed := n.serve("crashed", nil)
		crashed.lists <- healthy("a")
		n.must(n.Register(n.t.Context(), string(gpu), filepath.Join(n.dir, "crashed.sock"), "found.sock", []string{api.Version}))
		n.expect("present: a")
		crashed.stop()
		n.expect("lost: a(unhealthy)")
		n.serve("slow", nil)
		n.must(n.register(&api.RegisterRequest{Version: api.Version, Endpoint: "slow.sock", ResourceName: string(gpu)}))
		time.Sleep(time.Minute)
		n.expect("expected: a(unhealthy)")
	})
}

func TestCrashingPluginsDoNotPushOutTheOneThatWorks(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		n.startPlugin("good", nil)
		for i := range 2 * maxRegistrations {
			name := fmt.Sprint(i)
			p := n.serve(name, nil)
			n.must(n.Register(n.t.Context(), string(gpu), filepath.Join(n.dir, name+".sock"), name, []string{api.Version}))
			p.stop()
		}
		n.expect("present: good")
	})
}

func TestRegistrationsOfOneResourceAreBounded(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		n.startPlugin("first", nil)
		var later []*fakePlugin
		for i := range maxRegistrations {
			later = append(later, n.startPlugin(fmt.Sprint(i), nil))
		}
		for _, p := range slices.Backward(later) {
			p.stop()
			synctest.Wait()
		}
		n.expect("lost: 0(unhealthy)")
	})
}

func TestPluginFromTheWatcherLastsAsLongAsItsSocket(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		p, endpoint := n.serve("a", nil), filepath.Join(n.dir, "a.sock")
		n.must(n.Register(n.t.Context(), string(gpu), endpoint, "found.sock", []string{api.Version}))
		n.expect("expected:")
		p.lists <- healthy("a")
		p.lists <- nil
		n.expect("lost: a(unhealthy)")
		p.lists <- healthy("b")
		time.Sleep(time.Second)
		n.expect("present: b")
		n.Deregister(string(gpu), endpoint, "older.sock")
		n.expect("present: b")
		n.Deregister(string(gpu), endpoint, "found.sock")
		n.expect("lost: b(unhealthy)")
	})
}

func TestResourceIsExpectedAfterARestart(t *testing.T) {
	for name, harm := range map[string]func(path string) error{
		"intact":  func(string) error { return nil },
		"damaged": func(path string) error { return os.Truncate(path, 3) },
		"missing": os.Remove,
	} {
		t.Run("checkpoint "+name, func(t *testing.T) {
			inFakeTime(t, func(n *testNode) {
				n.startPlugin("a", nil)
				n.must(harm(n.checkpoint()))
				n.restart()
				n.expect("expected:")
				if _, err := n.Allocate(n.t.Context(), gpu, []string{"a"}); !errors.Is(err, ErrNoPlugin) {
					n.t.Errorf("Allocate = %v, want ErrNoPlugin", err)
				}
			})
		})
	}
}

func TestBadRegistrationLeavesNoTrace(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		n.serve("a", nil)
		for want, request := range map[string]*api.RegisterRequest{
			"this node only v1beta1":              {Version: "v0", Endpoint: "a.sock", ResourceName: string(gpu)},
			"not an extended resource":            {Version: api.Version, Endpoint: "a.sock", ResourceName: "cpu"},
			"is not a socket in":                  {Version: api.Version, Endpoint: "../a.sock", ResourceName: string(gpu)},
			"failed to get device plugin options": {Version: api.Version, Endpoint: "absent.sock", ResourceName: string(gpu)},
		} {
			if err := n.register(request); err == nil || !strings.Contains(err.Error(), want) {
				n.t.Errorf("got %v, want %q", err, want)
			}
		}
		if got := n.Inventory(); len(got) > 0 {
			n.t.Errorf("the inventory is %v", got)
		}
	})
}

func TestAllocateReturnsTheWholeResponseOrThePluginsError(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		n.startPlugin("a", &api.DevicePluginOptions{PreStartRequired: true})
		got, err := n.Allocate(n.t.Context(), gpu, []string{"a"})
		want := &AllocateResponse{
			Env: map[string]string{"PLUGIN": "a"}, Mounts: []Mount{{"/host", "/lib", true}}, Nodes: []Node{{"/dev/gpu7", "/dev/gpu0", "rw"}},
			Annotations: map[string]string{"key": "value"}, CDI: []string{"example.com/gpu=a"}, PreStart: true,
		}
		if err != nil || !reflect.DeepEqual(got, want) {
			n.t.Errorf("Allocate = %+v, %v; want %+v", got, err, want)
		}
		// A pod waits after ErrNoPlugin, and is rejected after any other error.
		if _, err := n.Allocate(n.t.Context(), gpu, []string{"broken"}); err == nil || errors.Is(err, ErrNoPlugin) {
			n.t.Errorf("a failed Allocate = %v", err)
		}
	})
}

func TestOptionalCallsAreMadeOnlyIfThePluginWantsThem(t *testing.T) {
	for _, tc := range []struct {
		options          *api.DevicePluginOptions
		preferred, calls []string
	}{
		{nil, nil, nil},
		{
			&api.DevicePluginOptions{GetPreferredAllocationAvailable: true, PreStartRequired: true},
			[]string{"b", "c"}, []string{"GetPreferredAllocation [a b c] [c] 2", "PreStartContainer [b]"},
		},
	} {
		inFakeTime(t, func(n *testNode) {
			p := n.startPlugin("a", tc.options)
			preferred, err := n.GetPreferredAllocation(n.t.Context(), gpu, []string{"a", "b", "c"}, []string{"c"}, 2)
			n.must(err)
			n.must(n.PreStartContainer(n.t.Context(), gpu, []string{"b"}, &AllocateResponse{}))
			if calls := p.takeCalls(); !slices.Equal(preferred, tc.preferred) || !slices.Equal(calls, tc.calls) {
				n.t.Errorf("with %v it prefers %q after the calls %q", tc.options, preferred, calls)
			}
		})
	}
}

func TestAbsentPluginHoldsUpAStartOnlyIfItWantedPreStartContainer(t *testing.T) {
	inFakeTime(t, func(n *testNode) {
		n.must(n.PreStartContainer(n.t.Context(), gpu, nil, &AllocateResponse{}))
		if err := n.PreStartContainer(n.t.Context(), gpu, nil, &AllocateResponse{PreStart: true}); !errors.Is(err, ErrNoPlugin) {
			n.t.Errorf("got %v, want ErrNoPlugin", err)
		}
	})
}
