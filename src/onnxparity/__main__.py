from onnxparity.cli import main

main()
