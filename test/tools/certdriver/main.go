// Certdriver runs the CSI node service of cert-manager's csi-lib, as a driver
// that this project did not write. All CSI calls and mounts are the library's.
// This file only stands in for the certificate issuer: each volume holds the
// file "note", with the volume attribute of that name.
//
//	certdriver NAME SOCKET DATA-FOLDER
package main

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"log"
	"os"
	"strings"

	"github.com/cert-manager/cert-manager/pkg/client/clientset/versioned/fake"
	"github.com/cert-manager/csi-lib/driver"
	"github.com/cert-manager/csi-lib/manager"
	"github.com/cert-manager/csi-lib/metadata"
	"github.com/cert-manager/csi-lib/storage"
	"k8s.io/klog/v2"
)

const nodeID = "certdriver-node"

var errNoIssuer = errors.New("there is no issuer")

type store struct{ *storage.Filesystem }

// RegisterMetadata is where the library first meets a volume.
func (s store) RegisterMetadata(meta metadata.Metadata) (bool, error) {
	registered, err := s.Filesystem.RegisterMetadata(meta)
	if err != nil {
		return false, err
	}
	return registered, s.WriteFiles(meta, map[string][]byte{"note": []byte(meta.VolumeContext["note"])})
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: certdriver NAME SOCKET DATA-FOLDER")
	}
	log.Fatal(run(os.Args[1], os.Args[2], os.Args[3]))
}

func run(name, socket, dir string) error {
	logger := klog.Background()
	// The library reads through an io/fs rooted at /, which takes no leading slash.
	if err := os.Chdir("/"); err != nil {
		return err
	}
	files, err := storage.NewFilesystem(logger, strings.TrimPrefix(dir, "/"))
	if err != nil {
		return err
	}
	renewals, err := manager.NewManager(manager.Options{
		Client: fake.NewClientset(), MetadataReader: files, Log: &logger, NodeID: nodeID,
		ReadyToRequest:     func(metadata.Metadata) (bool, string) { return false, errNoIssuer.Error() },
		GeneratePrivateKey: func(metadata.Metadata) (crypto.PrivateKey, error) { return nil, errNoIssuer },
		GenerateRequest:    func(metadata.Metadata) (*manager.CertificateRequestBundle, error) { return nil, errNoIssuer },
		SignRequest: func(metadata.Metadata, crypto.PrivateKey, *x509.CertificateRequest) ([]byte, error) {
			return nil, errNoIssuer
		},
		WriteKeypair: func(metadata.Metadata, crypto.PrivateKey, []byte, []byte) error { return errNoIssuer },
	})
	if err != nil {
		return err
	}
	server, err := driver.New(context.Background(), "unix://"+socket, logger, driver.Options{
		DriverName: name, DriverVersion: "1", NodeID: nodeID, Store: store{files}, Manager: renewals, ContinueOnNotReady: true})
	if err != nil {
		return err
	}
	return server.Run()
}
