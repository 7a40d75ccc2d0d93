package shim

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/events"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"deckhand/internal/exitcodes"
	"deckhand/internal/holder"
)

// longestStart bounds the OCI runtime's start of a container.
const longestStart = 2 * time.Minute

// A service answers containerd's calls about one pod's tasks. Those about a holder go to
// its holderTask, and the rest to containerd's own service.
type service struct {
	task.TTRPCTaskService
	publisher     events.Publisher
	holderProgram string
	holder        atomic.Pointer[holderTask] // nil if the pod has a pause container, or no sandbox any more
	startTimes    sync.Map                   // a time.Time for the id of each container that has been started
	outputs       sync.Map                   // an *output for the id of each container
}

// outputOf returns nil for an id that is no container's.
func (s *service) outputOf(id string) *output {
	if held, ok := s.outputs.Load(id); ok {
		return held.(*output)
	}
	return nil
}

// holderOf returns the holder that a call is about, or nil.
func (s *service) holderOf(id, execID string) *holderTask {
	if h := s.holder.Load(); h != nil && h.id == id && execID == "" {
		return h
	}
	return nil
}

func (s *service) Create(ctx context.Context, r *task.CreateTaskRequest) (*task.CreateTaskResponse, error) {
	var settings options.Options
	_ = r.GetOptions().UnmarshalTo(&settings) // A task need not have any.
	if namespaces, ok := s.holdable(ctx, r.GetBundle(), &settings); ok {
		h, err := startHolder(ctx, s.holderProgram, namespaces, r, s.publisher)
		if err != nil {
			return nil, errgrpc.ToGRPC(err)
		}
		s.holder.Store(h)
		return &task.CreateTaskResponse{Pid: h.pid}, nil
	}
	var spec containerSpec
	err := readSpec(r.GetBundle(), &spec)
	if h := s.holder.Load(); h != nil && err == nil {
		err = spec.checkIsolation(h.pid)
	}
	if err == nil && preferRunc(&spec, &settings) {
		r.Options.Value, err = proto.Marshal(&settings)
	}
	if err != nil {
		return nil, errgrpc.ToGRPC(err)
	}
	reply, err := s.TTRPCTaskService.Create(ctx, r)
	if err == nil {
		s.outputs.Store(r.GetID(), holdOutput(r.GetStdout(), r.GetStderr()))
	}
	return reply, err
}

// holdable reports whether a holder can stand in for a task. With any doubt it cannot.
func (s *service) holdable(ctx context.Context, bundle string, settings *options.Options) (holder.Namespaces, bool) {
	// Another OCI runtime may do more with a sandbox, such as start a virtual machine.
	known := slices.Contains([]string{"runc", "crun"}, filepath.Base(settings.GetBinaryName()))
	if !known || !holder.Allowed(ctx) || s.holder.Load() != nil {
		return holder.Namespaces{}, false
	}
	var spec holder.Spec
	if _, err := os.Stat(s.holderProgram); err != nil || readSpec(bundle, &spec) != nil {
		return holder.Namespaces{}, false
	}
	return holder.For(&spec)
}

func (s *service) Start(ctx context.Context, r *task.StartRequest) (*task.StartResponse, error) {
	if h := s.holderOf(r.GetID(), r.GetExecID()); h != nil {
		h.start()
		return &task.StartResponse{Pid: h.pid}, nil
	}
	if r.GetExecID() != "" {
		return s.TTRPCTaskService.Start(ctx, r)
	}
	// If containerd dies now, the start goes on, so that it is known whether the program ran.
	finishing, cancel := context.WithTimeout(context.WithoutCancel(ctx), longestStart)
	defer cancel()
	began := time.Now()
	reply, err := s.TTRPCTaskService.Start(finishing, r)
	if err == nil {
		s.startTimes.Store(r.GetID(), began)
	}
	return reply, err
}

func (s *service) State(ctx context.Context, r *task.StateRequest) (*task.StateResponse, error) {
	if h := s.holderOf(r.GetID(), r.GetExecID()); h != nil {
		return h.state(), nil
	}
	return s.TTRPCTaskService.State(ctx, r)
}

// Pids counts an exited container's process for as long as its output is unread. A containerd
// that starts deletes each task that has no process, before it has opened any container's output.
func (s *service) Pids(ctx context.Context, r *task.PidsRequest) (*task.PidsResponse, error) {
	only := func(pid uint32) *task.PidsResponse {
		return &task.PidsResponse{Processes: []*tasktypes.ProcessInfo{{Pid: pid}}}
	}
	if h := s.holderOf(r.GetID(), ""); h != nil {
		if h.hasExited() {
			return &task.PidsResponse{}, nil
		}
		return only(h.pid), nil
	}
	reply, err := s.TTRPCTaskService.Pids(ctx, r)
	if len(reply.GetProcesses()) > 0 {
		return reply, err
	}
	if state, _ := s.State(ctx, &task.StateRequest{ID: r.GetID()}); state != nil && !s.outputOf(r.GetID()).drained() {
		s.recordExit(ctx, state)
		return only(state.GetPid()), nil
	}
	return reply, err
}

func (s *service) Connect(ctx context.Context, r *task.ConnectRequest) (*task.ConnectResponse, error) {
	reply, err := s.TTRPCTaskService.Connect(ctx, r)
	if h := s.holderOf(r.GetID(), ""); h != nil && err == nil {
		reply.TaskPid = h.pid
	}
	return reply, err
}

func (s *service) Wait(ctx context.Context, r *task.WaitRequest) (*task.WaitResponse, error) {
	h := s.holderOf(r.GetID(), r.GetExecID())
	if h == nil {
		return s.TTRPCTaskService.Wait(ctx, r)
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-h.exited:
		return &task.WaitResponse{ExitStatus: h.exitStatus, ExitedAt: h.exitedAt}, nil
	}
}

// Kill answers by itself for a container that has exited, which containerd kills before
// it deletes it. What such a container left running has been killed at its exit. The answer
// waits until containerd has read the container's output, which it would otherwise give up.
func (s *service) Kill(ctx context.Context, r *task.KillRequest) (*emptypb.Empty, error) {
	state, err := s.State(ctx, &task.StateRequest{ID: r.GetID(), ExecID: r.GetExecID()})
	if err == nil && r.GetExecID() == "" && state.GetStatus() == tasktypes.Status_STOPPED {
		s.outputOf(r.GetID()).awaitDrained(ctx)
		return nil, errgrpc.ToGRPC(errFinished)
	}
	if h := s.holderOf(r.GetID(), r.GetExecID()); h != nil {
		return &emptypb.Empty{}, errgrpc.ToGRPC(h.signal(r.GetSignal()))
	}
	return s.TTRPCTaskService.Kill(ctx, r)
}

func (s *service) Delete(ctx context.Context, r *task.DeleteRequest) (*task.DeleteResponse, error) {
	if h := s.holderOf(r.GetID(), r.GetExecID()); h != nil {
		reply, err := h.delete(ctx)
		if err == nil {
			s.holder.Store(nil)
		}
		return reply, errgrpc.ToGRPC(err)
	}
	state, _ := s.State(ctx, &task.StateRequest{ID: r.GetID()}) // Delete reports a missing task.
	if state == nil || r.GetExecID() != "" {
		return s.TTRPCTaskService.Delete(ctx, r)
	}
	s.recordExit(ctx, state)
	release := retainFilesystem(filepath.Join(state.GetBundle(), "rootfs"))
	reply, err := s.TTRPCTaskService.Delete(ctx, r)
	go release()
	if err == nil {
		s.startTimes.Delete(r.GetID())
		s.outputOf(r.GetID()).release()
		s.outputs.Delete(r.GetID())
		_ = markNoContainer(state.GetBundle()) // Without the mark, the container is merely deleted again.
	}
	return reply, err
}

// recordExit does nothing for a container that runs, or never did.
func (s *service) recordExit(ctx context.Context, state *task.StateResponse) {
	if began, ran := s.startTimes.Load(state.GetID()); ran && state.GetStatus() == tasktypes.Status_STOPPED {
		exit := exitcodes.Exit{StartedAt: began.(time.Time), FinishedAt: state.GetExitedAt().AsTime(), Code: int32(state.GetExitStatus())}
		if err := exitcodes.Record(state.GetBundle(), exit); err != nil {
			log.G(ctx).WithError(err).Error("Cannot record a container's exit code")
		}
	}
}

// Shutdown follows each task's deletion, and ends the shim if that was the last.
func (s *service) Shutdown(ctx context.Context, r *task.ShutdownRequest) (*emptypb.Empty, error) {
	if s.holder.Load() != nil {
		return &emptypb.Empty{}, nil
	}
	return s.TTRPCTaskService.Shutdown(ctx, r)
}

// retainFilesystem keeps a mount's filesystem alive until release is called. When the last mount
// of an overlay goes, the kernel writes out all that is pending on the disk below it, other pods'
// data too. On a busy node that takes seconds, for which a container's exit need not wait.
func retainFilesystem(mountPoint string) (release func()) {
	clone, err := unix.OpenTree(unix.AT_FDCWD, mountPoint, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil { // Before Linux 5.2, the unmount waits.
		return func() {}
	}
	return func() { _ = unix.Close(clone) }
}
