package shim

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"

	"github.com/containerd/containerd/api/runtime/task/v3"
	runctask "github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/task"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/containerd/v2/pkg/shutdown"
	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/containerd/fifo"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"

	"deckhand/internal/holder"
)

// The "start" command passes the server its socket, and with -debug a second one, for profiles.
const socketFD, debugSocketFD = 3, 4

// serverArgs are what the "start" command runs the server with.
type serverArgs struct {
	namespace string
	debug     bool
}

// parseServerArgs returns false for the program's other uses, which have a command or other flags.
func parseServerArgs(args []string) (parsed serverArgs, ok bool) {
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&parsed.namespace, "namespace", "", "")
	flags.BoolVar(&parsed.debug, "debug", false, "")
	flags.String("id", "", "")
	flags.String("address", "", "")
	err := flags.Parse(args)
	return parsed, err == nil && flags.NArg() == 0 && parsed.namespace != ""
}

// serve answers containerd until the pod's last task is deleted. It runs in the first task's bundle.
func serve(args serverArgs) error {
	memory := newCollector()

	signals := make(chan os.Signal, 32)
	signal.Notify(signals, unix.SIGCHLD, unix.SIGTERM, unix.SIGINT, unix.SIGPIPE, unix.SIGUSR1)
	// The OCI runtime exits once it has made a container, whose process then becomes the shim's child.
	if err := reaper.SetSubreaper(1); err != nil {
		return err
	}
	ctx, stopper := shutdown.WithShutdown(namespaces.WithNamespace(context.Background(), args.namespace))
	logPipe, err := fifo.OpenFifoDup2(ctx, "log", unix.O_WRONLY, 0o700, unix.Stderr)
	if err != nil {
		return err
	}
	log.L.Logger.SetOutput(logPipe)
	if args.debug {
		log.L.Logger.SetLevel(log.DebugLevel)
		if unused, err := inherit(debugSocketFD); err == nil {
			_ = unused.Close()
		}
	}
	listener, err := inherit(socketFD)
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()

	tasks, err := newService(ctx, stopper)
	if err != nil {
		return err
	}
	server, err := ttrpc.NewServer(ttrpc.WithServerHandshaker(ttrpc.UnixSocketRequireSameUser()), ttrpc.WithUnaryServerInterceptor(memory.afterCalls))
	if err != nil {
		return err
	}
	task.RegisterTTRPCTaskService(server, newExitWhenForgotten(ctx, tasks, stopper.Shutdown))
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(ctx, listener) }()

	for {
		select {
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return err
		case received := <-signals:
			switch received {
			case unix.SIGCHLD:
				if err := reaper.Reap(); err != nil {
					log.G(ctx).WithError(err).Error("Cannot collect a child's exit")
				}
			case unix.SIGTERM, unix.SIGINT:
				stopper.Shutdown()
			case unix.SIGUSR1:
				stacks := make([]byte, 1<<20)
				_, _ = logPipe.Write(stacks[:runtime.Stack(stacks, true)])
			}
		}
	}
}

// inherit takes over a listening socket, which no child gets, and whose file goes when it is closed.
func inherit(fd uintptr) (net.Listener, error) {
	file := os.NewFile(fd, "socket")
	defer func() { _ = file.Close() }()
	listener, err := net.FileListener(file)
	if err != nil {
		return nil, fmt.Errorf("descriptor %d: %w", fd, err)
	}
	if socket, ok := listener.(*net.UnixListener); ok {
		socket.SetUnlinkOnClose(true)
	}
	return listener, nil
}

func newService(ctx context.Context, stopper shutdown.Service) (*service, error) {
	publisher, publisherErr := shim.NewPublisher(os.Getenv("TTRPC_ADDRESS"))
	self, selfErr := os.Executable()
	if err := errors.Join(publisherErr, selfErr); err != nil {
		return nil, err
	}
	containers, err := runctask.NewTaskService(ctx, publisher, stopper)
	return &service{TTRPCTaskService: containers, publisher: publisher, holderProgram: filepath.Join(filepath.Dir(self), holder.Program)}, err
}
