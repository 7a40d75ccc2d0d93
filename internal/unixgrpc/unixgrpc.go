// Package unixgrpc speaks gRPC over unix sockets. Every connection to the
// container runtime or to a plugin is made by [Client].
package unixgrpc

import (
	"context"
	"net"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
)

// Client returns a client that connects at its first call, and again after a
// loss. The socket is a path, with or without unix:// before it, and is never
// parsed as a URL.
func Client(socket string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///localhost", append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", strings.TrimPrefix(socket, "unix://"))
		}),
	}, options...)...)
}

// DeviceOptions are the options of a [Client] for a device plugin or a DRA
// driver. It reconnects quickly, and has room for the reply of a plugin that
// lists memory as many small devices.
func DeviceOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 2, MaxDelay: 5 * time.Second},
			MinConnectTimeout: 10 * time.Second,
		}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16 << 20)),
	}
}

// Serve serves the services that register adds until ctx ends, and returns once
// their handlers have.
func Serve(ctx context.Context, listener net.Listener, register func(*grpc.Server), options ...grpc.ServerOption) error {
	server := grpc.NewServer(append(options, grpc.WaitForHandlers(true))...)
	register(server)
	defer server.Stop()
	defer context.AfterFunc(ctx, server.Stop)()
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}
