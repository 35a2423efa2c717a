module example

go 1.19

require (
	attnd v0.0.0
	google.golang.org/grpc v1.64.1
)

replace attnd => ../../go
